PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test lint

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev,atari,box2d,cluster,mujoco,onnx,tensorboard,video]"
	touch $@

demo: setup
	$(BIN)/irlkit record Pendulum-v1 --expert builtin --episodes 10 --out out/pendulum.h5 --force
	$(BIN)/irlkit fit bc out/pendulum.h5 --out out/bc --force
	$(BIN)/irlkit eval out/bc
	$(BIN)/irlkit record irlkit/RoadNetwork-v0 --stochastic --episodes 300 --out out/trips.h5 --force
	$(BIN)/irlkit fit maxent out/trips.h5 --model paths --out out/routes --force

test: setup
	$(BIN)/pytest --numprocesses 2

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
