# The guided protocol of SiT-XL/2 at 512 px. Its guidance scale is unconfirmed, and is the one for 256 px.
extends: sit-sde-guided.yaml
ref: imagenet512
