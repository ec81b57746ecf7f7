description: The demo. Its scenes are synthetic, so its scores say nothing about real images.
vars:
  scenes: gkd-demo/scenes
  teacher: dinov2_vits14
  student: deit_tiny_patch16_224
  blocks: 9
stages:
  cache:
    run: build
    teacher: $teacher
    images: $scenes/train
    size: 112
    patch: 14
    views: 2
  encoder:
    run: distill
    cache: $cache
    student: $student
    steps: 60
    batch_size: 16
  model:
    run: segment
    data: $scenes/train
    head: fast
    crop: 112
    patch: 14
    steps: 100
    variants:
      cut-teacher-with-cache: {encoder: $teacher, blocks: $blocks, cache: $cache}
      distilled: {encoder: $encoder}
      undistilled: {encoder: $student}
  scores:
    run: eval
    model: $model
    data: [$scenes/day, $scenes/dusk]
