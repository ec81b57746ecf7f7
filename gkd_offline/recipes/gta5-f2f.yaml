description: The paper's F2F. A foundation model learns from a larger one on GTA5, and is tested on three real domains.
vars:
  gta5: data/gta5
  cityscapes: data/cityscapes
  bdd100k: data/bdd100k
  mapillary: data/mapillary
  teacher: dinov2_vitb14
  student: dinov2_vits14
  source: gta5:$gta5
  targets: [cityscapes:$cityscapes, bdd100k:$bdd100k, mapillary:$mapillary]
stages:
  source_cache:
    run: build
    spec: paper-source
    teacher: $teacher
    images: $source
  encoder:
    run: distill
    cache: $source_cache
    student: $student
    epochs: 30
    batch_size: 128
    lr: 1.25e-4
    warmup_steps: 0
    warm_start: false
    corrupt: 0
    held_out: 0
  model:
    run: segment
    encoder: $encoder
    data: $source
    head: mask2former
    crop: 512
    patch: 16
    resize: bicubic
    steps: 40000
    batch_size: 4
    lr: 1.0e-4
    warmup_steps: 0
    val_fraction: 0
    corrupt: 0
    inference: windows
    ignored_as_negative: true
    upsample_masks: true
  scores:
    run: eval
    model: $model
    data: $targets
