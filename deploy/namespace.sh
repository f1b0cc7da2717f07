#!/bin/sh
# Creates the namespace $1 unless it exists. A closed run can be inspected and resumed for 30 days.
set -eu

# The server's port opens before it can answer.
for _ in $(seq 30); do
    if temporal operator namespace describe --namespace "$1" >/dev/null 2>&1 ||
        temporal operator namespace create --namespace "$1" --retention 720h; then
        exit 0
    fi
    sleep 2
done
echo "The namespace $1 could not be created." >&2
exit 1
