# feedline keygen docker/feedline.key
# FEEDLINE_USER=$(id -u) docker compose -f docker/compose.yaml up --build --scale worker=4
name: feedline

x-feedline: &feedline
  build:
    context: ..
    dockerfile: docker/Dockerfile
  # A secret keeps its file's owner and mode, so the containers run as that owner.
  user: ${FEEDLINE_USER:?set it to the id of the key's owner}
  init: true
  secrets: [key]
  environment:
    FEEDLINE_ADDRESS: tcp://coordinator:5555
    FEEDLINE_KEY: /run/secrets/key

services:
  coordinator:
    <<: *feedline
    command: [serve, --bind, "tcp://*:5555", --workers, "0"]
    restart: unless-stopped

  worker:
    <<: *feedline
    command: [worker, --processes, "2"]
    restart: unless-stopped
    stop_grace_period: 30s

  trainer:
    <<: *feedline
    entrypoint: [python, /trainer.py]
    volumes: ["./trainer.py:/trainer.py:ro"]
    depends_on:
      coordinator:
        condition: service_healthy

secrets:
  key:
    file: ./feedline.key
