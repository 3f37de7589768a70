# JiT-B/32's protocol. Its guidance scale is unconfirmed, and is the one for patches of 16.
extends: jit-b-16.yaml
ref: imagenet512
