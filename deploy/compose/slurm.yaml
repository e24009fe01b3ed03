# Lends the containers this host's Slurm client settings, users and logs.
x-build: &build
  context: .
  args: { PACKAGES: slurm-client }

x-asks-slurm: &asks-slurm
  build: *build
  volumes:
    - /etc/slurm:/etc/slurm:ro
    - /run/munge:/run/munge:ro
    # sacct looks up SlurmUser and each job's owner.
    - /etc/passwd:/etc/passwd:ro
    - ${JOB_FILES:-/home}:${JOB_FILES:-/home}:ro

services:
  serve: *asks-slurm
  sweep: *asks-slurm
  worker:
    build: *build
    volumes: ["${JOB_FILES:-/home}:${JOB_FILES:-/home}:ro"]
