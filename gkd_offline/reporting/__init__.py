"""What `gkd report` shows, and how it is drawn."""
