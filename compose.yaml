# The service, the sweep, two workers and PostgreSQL. docs/how-to/deploy.md says how to give them a scheduler.
name: attribution

x-attribution: &attribution
  image: gpu-attribution:0.1.0
  build: .
  restart: unless-stopped
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 1m
  depends_on:
    postgres: { condition: service_healthy }
  volumes:
    - ./deploy/compose/attribution.toml:/etc/attribution/attribution.toml:ro
    - postgres-socket:/var/run/postgresql
  environment:
    ATTRIBUTION_CONFIG: /etc/attribution/attribution.toml
    ATTRIBUTION_DATABASE_URL: postgresql://attribution@/attribution?host=/var/run/postgresql
    PGPASSWORD: ${POSTGRES_PASSWORD:-attribution}
    ATTRIBUTION_SERVER__READ_TOKENS: ${READ_TOKENS:-}
    ATTRIBUTION_SERVER__WRITE_TOKENS: ${WRITE_TOKENS:-}
    ATTRIBUTION_LOKI__URL: ${LOKI_URL:-}
    ATTRIBUTION_PROMETHEUS__URL: ${PROMETHEUS_URL:-}

services:
  serve:
    <<: *attribution
    # Until tokens are set, it prints one: `docker compose logs serve`.
    command: [serve, --host, 0.0.0.0, --port, "8000"]
    ports: ["127.0.0.1:8000:8000"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/healthz')"]

  sweep:
    <<: *attribution
    command: [sweep, --watch]

  worker:
    <<: *attribution
    command: [worker]
    deploy: { replicas: 2 }

  postgres:
    image: postgres:17
    # Every user of the host can reach a container's address, so the others connect through the socket's volume.
    command: [postgres, -c, listen_addresses=127.0.0.1]
    restart: unless-stopped
    environment:
      POSTGRES_USER: attribution
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-attribution}
    volumes: ["postgres:/var/lib/postgresql/data", "postgres-socket:/var/run/postgresql"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, attribution]
      interval: 2s
      retries: 30

  loki:
    profiles: [observability]
    image: grafana/loki:3.7.2
    restart: unless-stopped
    ports: ["127.0.0.1:3100:3100"]
    volumes: ["loki:/loki"]

  prometheus:
    profiles: [observability]
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./deploy/compose/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus

volumes:
  postgres:
  postgres-socket:
  loki:
  prometheus:
