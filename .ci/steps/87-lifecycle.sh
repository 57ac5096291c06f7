# shellcheck shell=bash
# One set of scenarios for every bridge and client: each must halt a running action for the same causes, and no others.
need_debian cc gcc libc6-dev
need_python python checks/python/requirements.txt
PYTHONPATH="$PWD/python/src" pytest checks/lifecycle
