description: The paper's F2F from Cityscapes to ACDC's night, snow, fog and rain.
extends: gta5-f2f
vars:
  acdc: data/acdc
  source: cityscapes:$cityscapes
  targets: [acdc:$acdc]
