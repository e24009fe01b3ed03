# Lends the containers a kubeconfig, which uid 10001 must be able to read.
x-asks-kueue: &asks-kueue
  volumes: ["${KUBECONFIG:?name a kubeconfig with the role of deploy/kubernetes}:/etc/attribution/kubeconfig:ro"]
  environment:
    KUBECONFIG: /etc/attribution/kubeconfig
    ATTRIBUTION_SCHEDULER: kueue

services:
  serve: *asks-kueue
  sweep: *asks-kueue
  worker: *asks-kueue
