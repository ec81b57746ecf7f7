description: The demo. Its scenes are synthetic, so its scores say nothing about real images.
vars:
  scenes: gkd-demo/scenes
  teacher: dinov2_vits14
  student: deit_tiny_patch16_224
stages:
  cache:
    run: build
    teacher: $teacher
    images: $scenes/train
    size: 112
    patch: 14
    views: 4
  encoder:
    run: distill
    cache: $cache
    student: $student
    steps: 150
    batch_size: 16
  model:
    run: segment
    data: $scenes/train
    head: mask2former-lite
    crop: 112
    patch: 14
    steps: 300
    variants:
      distilled: {encoder: $encoder}
      undistilled: {encoder: $student}
  scores:
    run: eval
    model: $model
    data: [$scenes/day, $scenes/dusk]
