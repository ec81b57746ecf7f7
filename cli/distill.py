"""`gkd-distill`."""

from gkd_offline.settings.training import DistillSettings

from .options import make_command

main = make_command("gkd-distill", "distill", DistillSettings, "Distil a student from a cache or a live teacher.")

if __name__ == "__main__":
    main()
