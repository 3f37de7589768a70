# The guided protocol of DiT-XL/2 at 512 px.
extends: dit-guided.yaml
ref: imagenet512
