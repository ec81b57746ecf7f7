"""The classes and id tables of the public datasets."""

import json
from pathlib import Path

from gkd_offline.data.classes import IGNORE, Classes
from gkd_offline.data.labels import LabelMap
from gkd_offline.errors import GkdError

# name: (colour, Cityscapes id, SYNTHIA id, Mapillary names without their groups)
_STREET = {
    "road": ((128, 64, 128), 7, 3, "parking bike-lane service-lane general crosswalk-plain crosswalk-zebra"),
    "sidewalk": ((244, 35, 232), 8, 4, "curb curb-cut pedestrian-area"),
    "building": ((70, 70, 70), 11, 2, ""),
    "wall": ((102, 102, 156), 12, 21, ""),
    "fence": ((190, 153, 153), 13, 5, ""),
    "pole": ((153, 153, 153), 17, 7, "street-light utility-pole"),
    "traffic light": ((250, 170, 30), 19, 15, "traffic-light"),
    "traffic sign": ((220, 220, 0), 20, 9, "front back traffic-sign-frame"),
    "vegetation": ((107, 142, 35), 21, 6, ""),
    "terrain": ((152, 251, 152), 22, 16, ""),
    "sky": ((70, 130, 180), 23, 1, ""),
    "person": ((220, 20, 60), 24, 10, ""),
    "rider": ((255, 0, 0), 25, 17, "bicyclist motorcyclist other-rider"),
    "car": ((0, 0, 142), 26, 8, ""),
    "truck": ((0, 0, 70), 27, 18, ""),
    "bus": ((0, 60, 100), 28, 19, ""),
    "train": ((0, 80, 100), 31, 20, "on-rails"),
    "motorcycle": ((0, 0, 230), 32, 12, ""),
    "bicycle": ((119, 11, 32), 33, 11, ""),
}
STREET = Classes(tuple(_STREET), tuple(row[0] for row in _STREET.values()))


def _table(ids: list[int], ignored: range | list[int]) -> dict[int, int]:
    return {**dict.fromkeys(ignored, IGNORE), **{value: index for index, value in enumerate(ids)}}


# GTA5 writes Cityscapes' id -1 (licence plate) as 34.
CITYSCAPES_IDS = LabelMap(_table([row[1] for row in _STREET.values()], range(35)))
SYNTHIA_IDS = LabelMap(_table([row[2] for row in _STREET.values()], range(23)), channel=0)
TRAIN_IDS = LabelMap(_table(list(range(19)), [255]), cure="This kind expects train ids, 0 to 18 and 255.")
URBANSYN_IDS = LabelMap(_table(list(range(19)), [19, 255]))


def mapillary_ids(root: Path) -> LabelMap:
    names = ("config_v1.2.json", "config_v1.1.json", "config.json")
    config = next((root / name for name in names if (root / name).is_file()), None)
    if config is None:
        raise GkdError(f"{root} lacks Mapillary's class list ({' or '.join(names)}).")
    ours = {word: i for i, (name, row) in enumerate(_STREET.items()) for word in [name, *row[3].split()]}
    try:
        theirs = [label["name"].split("--")[-1] for label in json.loads(config.read_bytes())["labels"]]
    except (ValueError, KeyError, TypeError):
        raise GkdError(f"{config} is not Mapillary's class list.") from None
    return LabelMap({value: ours.get(name, IGNORE) for value, name in enumerate(theirs)})


_AERIAL_COLOURS = ((255, 255, 255), (0, 0, 255), (0, 255, 255), (0, 255, 0), (255, 255, 0), (255, 0, 0))
AERIAL = Classes(("impervious surface", "building", "low vegetation", "tree", "car", "clutter"), _AERIAL_COLOURS)
AERIAL_IDS = LabelMap(
    _table(list(range(1, 7)), [0]),
    colours={(0, 0, 0): IGNORE, **{colour: index for index, colour in enumerate(_AERIAL_COLOURS)}},
    saturate=True,
)

_ADE20K = """
wall building sky floor tree ceiling road bed windowpane grass cabinet sidewalk person earth door table
mountain plant curtain chair car water painting sofa shelf house sea mirror rug field armchair seat fence
desk rock wardrobe lamp bathtub railing cushion base box column signboard chest_of_drawers counter sand sink
skyscraper fireplace refrigerator grandstand path stairs runway case pool_table pillow screen_door stairway
river bridge bookcase blind coffee_table toilet flower book hill bench countertop stove palm kitchen_island
computer swivel_chair boat bar arcade_machine hovel bus towel light truck tower chandelier awning streetlight
booth television_receiver airplane dirt_track apparel pole land bannister escalator ottoman bottle buffet
poster stage van ship fountain conveyer_belt canopy washer plaything swimming_pool stool barrel basket
waterfall tent bag minibike cradle oven ball food step tank trade_name microwave pot animal bicycle lake
dishwasher screen blanket sculpture hood sconce vase traffic_light tray ashcan fan pier crt_screen plate
monitor bulletin_board shower radiator glass clock flag
"""
ADE20K = Classes(tuple(name.replace("_", " ") for name in _ADE20K.split()))
ADE20K_IDS = LabelMap(_table(list(range(1, 151)), [0]))
