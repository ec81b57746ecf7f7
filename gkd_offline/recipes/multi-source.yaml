description: F2L with three synthetic source domains at once.
extends: gta5-f2l
vars:
  synthia: data/synthia
  urbansyn: data/urbansyn
  source: [gta5:$gta5, synthia:$synthia, urbansyn:$urbansyn]
