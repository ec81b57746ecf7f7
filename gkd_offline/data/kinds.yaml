# The public datasets, each as a dataset.yaml would describe it. Of `layouts`, the first that has files is used.

cityscapes:
  images: leftImg8bit/{split}/{name}_leftImg8bit.*
  masks: gtFine/{split}/{name}_gtFine_labelIds.*
  classes: &cityscapes_ids {
    road: 7, sidewalk: 8, building: 11, wall: 12, fence: 13, pole: 17, traffic light: 19, traffic sign: 20,
    vegetation: 21, terrain: 22, sky: 23, person: 24, rider: 25, car: 26, truck: 27, bus: 28, train: 31,
    motorcycle: 32, bicycle: 33}
  ignore: &cityscapes_void [0-6, 9, 10, 14-16, 18, 29, 30, 34]  # GTA5 writes the licence plate's -1 as 34.
  colours: &street_colours [
    "#804080", "#f423e8", "#464646", "#66669c", "#be9999", "#999999", "#faaa1e", "#dcdc00", "#6b8e23", "#98fb98",
    "#4682b4", "#dc143c", "#ff0000", "#00008e", "#000046", "#003c64", "#005064", "#0000e6", "#770b20"]
  short_side: 512
  long_side: 1024

bdd100k:
  layouts:
    - images: images/10k/{split}/{name}.*
    - images: 10k/{split}/{name}.*
    - {images: "seg/images/{split}/{name}.*", masks: "seg/labels/{split}/{name}_train_id.*"}
    - images: images/{split}/{name}.*
  masks: ["labels/sem_seg/masks/{split}/{name}.*", "labels/{split}/{name}_train_id.*"]
  classes: &train_ids [
    road, sidewalk, building, wall, fence, pole, traffic light, traffic sign, vegetation, terrain, sky, person,
    rider, car, truck, bus, train, motorcycle, bicycle]
  colours: *street_colours
  skip_wrong_sizes: true  # Six images are portrait, with landscape masks.
  short_side: 720
  long_side: 1280
  train_side: 512

gta5:
  images: images/{name}.*
  layouts:
    - masks: labels/{name}.*
      exclude: "**/*_labelTrainIds.png"
      classes: *cityscapes_ids
      ignore: *cityscapes_void
    - {masks: "labels/{name}_labelTrainIds.png", classes: *train_ids}
  colours: *street_colours
  skip_wrong_sizes: true  # About 60 masks differ from their images.
  short_side: 512

synthia:
  images: RGB/{name}.*
  layouts:
    - masks: GT/LABELS/{name}.*
      exclude: "**/*_labelTrainIds.png"
      channel: red
      classes: {
        road: 3, sidewalk: 4, building: 2, wall: 21, fence: 5, pole: 7, traffic light: 15, traffic sign: 9,
        vegetation: 6, terrain: 16, sky: 1, person: 10, rider: 17, car: 8, truck: 18, bus: 19, train: 20,
        motorcycle: 12, bicycle: 11}
      ignore: [0, 13, 14, 22]
    - {masks: "GT/LABELS/{name}_labelTrainIds.png", classes: *train_ids}
  colours: *street_colours
  short_side: 512

urbansyn:
  layouts:
    - {images: "rgb/rgb_{name}.*", masks: "ss/ss_{name}.*"}
    - {images: "rgb/{name}.*", masks: "ss/{name}.*"}
  classes: *train_ids
  ignore: [19, 255]
  colours: *street_colours
  short_side: 512

mapillary:
  images: "{split}/images/{name}.*"
  masks: ["{split}/v1.2/labels/{name}.*", "{split}/labels/{name}.*"]
  legend: [config_v1.2.json, config_v1.1.json, config.json]
  classes:
    road: [
      construction--flat--bike-lane, construction--flat--crosswalk-plain, construction--flat--parking,
      construction--flat--road, construction--flat--service-lane, marking--crosswalk-zebra, marking--general]
    sidewalk: [
      construction--barrier--curb, construction--flat--curb-cut, construction--flat--pedestrian-area,
      construction--flat--sidewalk]
    building: [construction--structure--building]
    wall: [construction--barrier--wall]
    fence: [construction--barrier--fence]
    pole: [object--street-light, object--support--pole, object--support--utility-pole]
    traffic light: [object--traffic-light]
    traffic sign: [object--support--traffic-sign-frame, object--traffic-sign--back, object--traffic-sign--front]
    vegetation: [nature--vegetation]
    terrain: [nature--terrain]
    sky: [nature--sky]
    person: [human--person]
    rider: [human--rider--bicyclist, human--rider--motorcyclist, human--rider--other-rider]
    car: [object--vehicle--car]
    truck: [object--vehicle--truck]
    bus: [object--vehicle--bus]
    train: [object--vehicle--on-rails]
    motorcycle: [object--vehicle--motorcycle]
    bicycle: [object--vehicle--bicycle]
  ignore: rest
  colours: *street_colours
  short_side: 512
  long_side: 1024
  label_scale: 0.5

acdc:
  images: rgb_anon/{part}/{split}/{name}_rgb_anon.*
  masks: gt/{part}/{split}/{name}_gt_labelTrainIds.*
  parts: [night, snow, fog, rain]
  classes: *train_ids
  colours: *street_colours
  short_side: 540
  long_side: 960
  train_side: 512

potsdam:
  layouts:
    - {images: "img_dir/{split}/{name}.*", masks: "ann_dir/{split}/{name}.*", lists: {}}
    - images: RGB/img_dir/{split}/{name}.*
      masks: RGB/ann_dir/{split}/{name}.*
      lists: {}
      splits: &rgb {train-rgb: train, val-rgb: val}
      domain: rgb
    - images: IRRG/img_dir/{split}/{name}.*
      masks: ["IRRG/ann_dir/{split}/{name}.*", "RGB/ann_dir/{split}/{name}.*"]
      lists: {}
      splits: &irrg {train-irrg: train, val-irrg: val}
      domain: irrg
    - {images: "**/top_potsdam_{name}_RGB.tif*", splits: *rgb, domain: rgb}
    - {images: "**/top_potsdam_{name}_RGBIR.tif*", splits: *rgb, domain: rgb}
    - {images: "**/top_potsdam_{name}_IRRG.tif*", splits: *irrg, domain: irrg}
    - {images: "**/top_potsdam_{name}_RGBIR.tif*", splits: *irrg, domain: irrg, bands: [3, 0, 1]}
  masks:  # The participants' download repeats some tiles of the complete one.
    - "**/*participants*/**/top_potsdam_{name}_label_noBoundary.tif*"
    - "**/top_potsdam_{name}_label_noBoundary.tif*"
    - "**/*participants*/**/top_potsdam_{name}_label.tif*"
    - "**/top_potsdam_{name}_label.tif*"
  lists:
    train: [2_10, 2_11, 2_12, 3_10, 3_11, 3_12, 4_10, 4_11, 4_12, 5_10, 5_11, 5_12,
            6_7, 6_8, 6_9, 6_10, 6_11, 6_12, 7_7, 7_8, 7_9, 7_10, 7_11, 7_12]
    val: [2_13, 2_14, 3_13, 3_14, 4_13, 4_14, 4_15, 5_13, 5_14, 5_15, 6_13, 6_14, 6_15, 7_13]
  classes: &aerial
    impervious surface: [1, "#ffffff"]
    building: [2, "#0000ff"]
    low vegetation: [3, "#00ffff"]
    tree: [4, "#00ff00"]
    car: [5, "#ffff00"]
    clutter: [6, "#ff0000"]
  ignore: &aerial_void [0, "#000000"]
  threshold: 128  # Some tiles have slightly off colours.
  tiles: true

vaihingen:
  layouts:
    - {images: "img_dir/{split}/{name}.*", masks: "ann_dir/{split}/{name}.*", lists: {}}
    - {images: "**/top/top_mosaic_09cm_area{name}.tif*", splits: *irrg, domain: irrg}
    - {images: "**/images/top_mosaic_09cm_area{name}.tif*", splits: *irrg, domain: irrg}
  masks:
    - "**/*participants*/**/top_mosaic_09cm_area{name}_noBoundary.tif*"
    - "**/top_mosaic_09cm_area{name}_noBoundary.tif*"
    - "**/*participants*/**/top_mosaic_09cm_area{name}.tif*"
    - "**/top_mosaic_09cm_area{name}.tif*"
  lists:
    train: [1, 3, 5, 7, 11, 13, 15, 17, 21, 23, 26, 28, 30, 32, 34, 37]
    val: [2, 4, 6, 8, 10, 12, 14, 16, 20, 22, 24, 27, 29, 31, 33, 35, 38]
  classes: *aerial
  ignore: *aerial_void
  threshold: 128
  tiles: true

ade20k:
  images: images/{split}/{name}.*
  masks: annotations/{split}/{name}.*
  classes: {
    wall: 1, building: 2, sky: 3, floor: 4, tree: 5, ceiling: 6, road: 7, bed: 8, windowpane: 9, grass: 10,
    cabinet: 11, sidewalk: 12, person: 13, earth: 14, door: 15, table: 16, mountain: 17, plant: 18, curtain: 19,
    chair: 20, car: 21, water: 22, painting: 23, sofa: 24, shelf: 25, house: 26, sea: 27, mirror: 28, rug: 29,
    field: 30, armchair: 31, seat: 32, fence: 33, desk: 34, rock: 35, wardrobe: 36, lamp: 37, bathtub: 38,
    railing: 39, cushion: 40, base: 41, box: 42, column: 43, signboard: 44, chest of drawers: 45, counter: 46,
    sand: 47, sink: 48, skyscraper: 49, fireplace: 50, refrigerator: 51, grandstand: 52, path: 53, stairs: 54,
    runway: 55, case: 56, pool table: 57, pillow: 58, screen door: 59, stairway: 60, river: 61, bridge: 62,
    bookcase: 63, blind: 64, coffee table: 65, toilet: 66, flower: 67, book: 68, hill: 69, bench: 70,
    countertop: 71, stove: 72, palm: 73, kitchen island: 74, computer: 75, swivel chair: 76, boat: 77, bar: 78,
    arcade machine: 79, hovel: 80, bus: 81, towel: 82, light: 83, truck: 84, tower: 85, chandelier: 86, awning: 87,
    streetlight: 88, booth: 89, television receiver: 90, airplane: 91, dirt track: 92, apparel: 93, pole: 94,
    land: 95, bannister: 96, escalator: 97, ottoman: 98, bottle: 99, buffet: 100, poster: 101, stage: 102, van: 103,
    ship: 104, fountain: 105, conveyer belt: 106, canopy: 107, washer: 108, plaything: 109, swimming pool: 110,
    stool: 111, barrel: 112, basket: 113, waterfall: 114, tent: 115, bag: 116, minibike: 117, cradle: 118,
    oven: 119, ball: 120, food: 121, step: 122, tank: 123, trade name: 124, microwave: 125, pot: 126, animal: 127,
    bicycle: 128, lake: 129, dishwasher: 130, screen: 131, blanket: 132, sculpture: 133, hood: 134, sconce: 135,
    vase: 136, traffic light: 137, tray: 138, ashcan: 139, fan: 140, pier: 141, crt screen: 142, plate: 143,
    monitor: 144, bulletin board: 145, shower: 146, radiator: 147, glass: 148, clock: 149, flag: 150}
  ignore: [0]
  short_side: 512
