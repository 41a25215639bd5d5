# The image that image.sh loads into the node.
image:
  repository: localhost/pulse
  tag: e2e
  pullPolicy: Never
