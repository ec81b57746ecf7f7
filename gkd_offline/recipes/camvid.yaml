description: >-
  Cached views, compression and GKD's ablations on CamVid (labelled by Brostow et al.), from train to day
  and dusk. Sized for two CPU cores.
vars:
  camvid: data/camvid
  photos: data/photos
  teacher: dinov2_vits14
  student: deit_tiny_patch16_224
  cnn: resnet18
  source: $camvid/train
  steps: 600
  long_steps: 2400
  seeds: [0, 1, 2]
stages:
  cache:
    run: build
    teacher: $teacher
    images: $source
    size: 168
    patch: 14
    variants:
      default: {}
      1-view: {views: 1}
      4-views: {views: 4}
      4-views-fp16: {views: 4, codec: fp16}
      4-views-compact: {views: 4, codec: compact}
      4-views-masked: {views: 4, masked_views: 2}
  proxy_cache: {run: build, teacher: $teacher, images: $photos, size: 168, patch: 14, views: 2}
  proxy: {run: distill, cache: $proxy_cache, student: $student, steps: $steps}

  headline:
    run: distill
    cache: $cache.default
    student: $student
    steps: $steps
    grid: {seed: $seeds}
    variants:
      gkd: {}
      gkd-after-proxy: {init: $proxy}
  live:
    run: distill
    teacher: $teacher
    images: $source
    size: 168
    patch: 14
    student: $student
    steps: $steps
    grid: {seed: $seeds}
    variants: {live-teacher: {}}
  ablation:
    run: distill
    cache: $cache.default
    student: $student
    steps: $steps
    variants:
      1-view: {cache: $cache.1-view}
      4-views: {cache: $cache.4-views}
      4-views-fp16: {cache: $cache.4-views-fp16}
      4-views-compact: {cache: $cache.4-views-compact}
      4-views-masked: {cache: $cache.4-views-masked, mask_target: masked}
      mse: {loss: mse}
      random-heads: {warm_start: false}
      long: {steps: $long_steps}
      long-random-heads: {steps: $long_steps, warm_start: false}
      cnn: {student: $cnn}

  seeded_probe:
    <<: &probe {run: segment, data: $source, val: $camvid/val, ignore_label: 11, head: linear, crop: 168, patch: 14,
                image_size: 168, steps: 400, val_every: 400}
    grid: {seed: $seeds}
    variants:
      teacher: {encoder: $teacher}
      undistilled: {encoder: $student}
      cached: {encoder: $headline}
      live: {encoder: $live}
      1/16-of-labels: {encoder: $headline.gkd, label_fraction: 1/16}
  probe:
    <<: *probe
    variants:
      ablation: {encoder: $ablation}
      cnn-undistilled: {encoder: $cnn}
      fine-tuned: {encoder: $student, unfreeze: true, encoder_lr_scale: 0.01}
      single-stage: {encoder: $student, unfreeze: true, encoder_lr_scale: 0.01, teacher: $teacher}

  seeded: {run: eval, model: $seeded_probe, data: &domains [$camvid/day, $camvid/dusk]}
  single: {run: eval, model: $probe, data: *domains}
