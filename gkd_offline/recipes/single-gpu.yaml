description: GTA5 to Cityscapes on a small budget. No proxy set, the warm start, and a tenth of the paper's passes.
vars:
  gta5: data/gta5
  cityscapes: data/cityscapes
  teacher: dinov2_vitb14
  student: deit_small_patch16_224
stages:
  cache:
    run: build
    teacher: $teacher
    images: gta5:$gta5
    views: 4
    codec: compact
  encoder:
    run: distill
    cache: $cache
    student: $student
    epochs: 8
    batch_size: 32
  model:
    run: segment
    encoder: $encoder
    data: gta5:$gta5
    steps: 20000
  scores:
    run: eval
    model: $model
    data: cityscapes:$cityscapes
