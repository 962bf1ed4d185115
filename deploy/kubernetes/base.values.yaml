# The chart's values for the folder base. Users' overlays patch it by name and by position, and may
# pin an older image, so it keeps its objects, its order and its flags.
image: stoker
engines:
  engine: {model: Qwen/Qwen3-8B, kind: StatefulSet}
