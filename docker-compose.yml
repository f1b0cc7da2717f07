# Temporal on PostgreSQL, with warmloop workers. See docs/deployment.md.
name: warmloop

x-password: &password ${WARMLOOP_DB_PASSWORD:-temporal}

x-probe: &probe
  interval: 5s
  timeout: 5s
  retries: 3
  start_period: 60s

x-admin: &admin
  image: temporalio/admin-tools:1.31.0
  entrypoint: [sh]

x-warmloop: &warmloop
  build: .
  restart: unless-stopped
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-worker: &worker
  <<: *warmloop
  # A worker lets calls in flight go on for 120 s.
  stop_grace_period: 130s
  healthcheck:
    <<: *probe
    # This metric appears once the worker polls its queue.
    test:
      - CMD
      - python
      - -c
      - |
        from http.client import HTTPConnection
        metrics = HTTPConnection("127.0.0.1", 9464)
        metrics.request("GET", "/metrics")
        assert b"temporal_num_pollers" in metrics.getresponse().read()

services:
  postgres:
    image: postgres:16.13-alpine
    restart: unless-stopped
    environment:
      POSTGRES_USER: temporal
      POSTGRES_PASSWORD: *password
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      <<: *probe
      # Over TCP, as the server that creates the database answers on its socket only.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, temporal]

  schema:
    <<: *admin
    command: [/schema.sh]
    environment:
      SQL_PASSWORD: *password
    volumes:
      - ./deploy/schema.sh:/schema.sh:ro
    depends_on:
      postgres: {condition: service_healthy}

  temporal:
    image: temporalio/server:1.31.0
    restart: unless-stopped
    environment:
      DB: postgres12
      DB_PORT: "5432"
      POSTGRES_SEEDS: postgres
      POSTGRES_USER: temporal
      POSTGRES_PWD: *password
      BIND_ON_IP: 0.0.0.0
      DYNAMIC_CONFIG_FILE_PATH: /etc/temporal/config/dynamicconfig/warmloop.yaml
    volumes:
      - ./deploy/temporal.yaml:/etc/temporal/config/dynamicconfig/warmloop.yaml:ro
    ports:
      - 127.0.0.1:${WARMLOOP_TEMPORAL_PORT:-7233}:7233
    healthcheck:
      <<: *probe
      test: [CMD, nc, -z, 127.0.0.1, "7233"]
    depends_on:
      schema: {condition: service_completed_successfully}

  namespace:
    <<: *admin
    command: [/namespace.sh, default]
    environment:
      TEMPORAL_ADDRESS: temporal:7233
    volumes:
      - ./deploy/namespace.sh:/namespace.sh:ro
    depends_on:
      temporal: {condition: service_healthy}

  ui:
    image: temporalio/ui:2.49.1
    restart: unless-stopped
    environment:
      TEMPORAL_ADDRESS: temporal:7233
    ports:
      - 127.0.0.1:${WARMLOOP_UI_PORT:-8233}:8080
    healthcheck:
      <<: *probe
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8080/healthz"]
    depends_on:
      temporal: {condition: service_healthy}

  emulator:
    <<: *warmloop
    command: [emulator, --host, 0.0.0.0, --port, "8400"]
    healthcheck:
      <<: *probe
      test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 8400))"]

  # The demo agent on the emulator. It takes no variable from outside, so no real key can reach it.
  worker:
    <<: *worker
    command: [worker, "warmloop.demo:agent", --metrics, "9464"]
    environment:
      TEMPORAL_ADDRESS: temporal:7233
      ANTHROPIC_BASE_URL: http://emulator:8400/anthropic
      ANTHROPIC_API_KEY: emulated-anthropic-key
    depends_on:
      namespace: {condition: service_completed_successfully}
      emulator: {condition: service_healthy}

  # Your agent on a real vendor. Its keys come from deploy/.env alone, and it is not told of the emulator.
  agent:
    <<: *worker
    profiles: [agent]
    command: [worker, "${WARMLOOP_AGENT:-app:agent}", --metrics, "9464"]
    env_file:
      - {path: deploy/.env, required: false}
    environment:
      TEMPORAL_ADDRESS: temporal:7233
    volumes:
      - type: bind
        source: ${WARMLOOP_APP:-./app}
        target: /app
        read_only: true
        bind: {create_host_path: false}
    depends_on:
      namespace: {condition: service_completed_successfully}

volumes:
  postgres:
