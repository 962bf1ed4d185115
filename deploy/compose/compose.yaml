# A router before four simulated engines. docs/production.md says how to put real ones in their place.
name: stoker

x-stoker: &stoker
  image: stoker
  pull_policy: never
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

services:
  router:
    <<: *stoker
    command: [serve, "--listen=:8080", "--admin=:8081"]
    environment:
      STOKER_WORKER: ${STOKER_WORKER:-dns+http://engine:8000}
      STOKER_ADMIN_TOKEN: ${STOKER_ADMIN_TOKEN:?set it to a secret, which the dashboard asks for}
      HF_TOKEN: ${HF_TOKEN:-}
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:8081:8081"]
    volumes: ["home:/var/lib/stoker"]
    healthcheck:
      test: [CMD, stoker, ctl, status]
      interval: 10s
    # Longer than --shutdown-grace, so that running requests finish.
    stop_grace_period: 45s

  engine:
    <<: *stoker
    command: [mock, "--listen=0.0.0.0:8000"]
    deploy:
      replicas: 4

volumes:
  home:
