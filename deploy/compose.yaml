# A coordinator and two workers on one machine. docs/kubernetes.md shows how to use it.
name: feedline

x-feedline: &feedline
  image: feedline:cpu
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  restart: unless-stopped

x-tokens: &tokens
  FEEDLINE_TOKEN: ${FEEDLINE_TOKEN:?set it to the trainers' token}
  FEEDLINE_WORKER_TOKEN: ${FEEDLINE_WORKER_TOKEN:?set it to the workers' token}

services:
  coordinator:
    <<: *feedline
    build: {context: .., target: cpu}
    command: [coordinator, "--listen=:7460", "--metrics-listen=0.0.0.0:9460", --state=/tmp/state]
    environment:
      <<: *tokens
      FEEDLINE_ADMIN_TOKEN: ${FEEDLINE_ADMIN_TOKEN:?set it to the operators' token}
    # The image's /tmp is open to all, and so a volume that begins as a copy of it is too.
    tmpfs: []
    volumes: ["state:/tmp"]
    ports: ["127.0.0.1:7460:7460"]

  worker:
    <<: *feedline
    pull_policy: never
    depends_on: [coordinator]
    command:
      - worker
      - --coordinator=coordinator:7460
      - --listen=:7461
      - --metrics-listen=0.0.0.0:9460
      - --data-root=${DATA:?set it to the absolute path of the data}
    environment:
      <<: *tokens
      FEEDLINE_BUFFER_BYTES: 2GiB
    # At the path that the host has, so that a trainer there names the same files.
    volumes:
      - {type: bind, source: "${DATA}", target: "${DATA}", read_only: true}
    deploy:
      replicas: 2
      resources:
        limits: {memory: 3gb}

volumes:
  state:
