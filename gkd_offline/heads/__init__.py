"""Segmentation heads by name, each with its layers, its loss and its scores."""

from gkd_offline.heads.fast import FastHead
from gkd_offline.heads.head import Head
from gkd_offline.heads.linear import LinearHead
from gkd_offline.heads.mask2former.head import Mask2Former, Mask2FormerLite

HEADS: dict[str, type[Head]] = {
    "fast": FastHead,
    "linear": LinearHead,
    "mask2former": Mask2Former,
    "mask2former-lite": Mask2FormerLite,
}
