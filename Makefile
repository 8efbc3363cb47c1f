# Every target sets itself up in $(VENV), which also sees the packages of $(PYTHON): a torch that is
# installed already is not installed again.
PYTHON ?= python3
VENV ?= .venv
PYTEST_FLAGS ?=

OLDEST_TORCH = 2.11
NEWEST_TORCH = 2.16
TORCHES ?= 2.11.0 2.12.0 2.12.1 2.13.0 2.14.0 2.14.1 2.15.0 2.16.0
ARCHITECTURES ?= 7.5 8.0 8.9 9.0 10.0 12.0+PTX

python = "$(VENV)/bin/python"
pytest = $(python) -m pytest $(PYTEST_FLAGS)
# A machine with a GPU and no toolkit gets nvcc from PyPI.
nvcc_extra = $(shell command -v nvidia-smi >/dev/null && ! command -v nvcc >/dev/null && echo ,cuda)

.PHONY: test demo lint wheel test-wheel cuda-library test-compilers test-torch-range sanitize-cpu sanitize-gpu
.SECONDARY:

# Idle threads must sleep, or each test process spins on the cores of the others. Huge pages spare
# the tests of real models most of their page faults.
test: $(VENV)/has-test
	$(python) -m torchmask build
	OMP_WAIT_POLICY=passive THP_MEM_ALLOC_ENABLE=1 $(pytest) --numprocesses=auto --maxprocesses=8

demo: $(VENV)/has-demo
	$(python) -m torchmask build
	$(python) -m bench.demo

lint: $(VENV)/has-lint
	$(python) -m ruff check
	$(python) -m ruff format --check
	$(python) -m mypy
	find csrc bench -regex '.*\.\(h\|cpp\|cuh\|cu\)' | xargs "$(VENV)/bin/clang-format" --dry-run --Werror

# nvcc 12.8 serves the drivers of CUDA 12 and 13. The libraries link against the glibc and libstdc++
# of manylinux_2_28, and take what that libstdc++ lacks from the compiler's static one.
tools = $(abspath $(VENV))/manylinux
wheel: $(VENV)/has-wheel $(VENV)/manylinux/c++ $(TORCHES:%=$(VENV)/torch-%/torch)
	rm -f dist/*manylinux*.whl
	PATH="$(abspath $(VENV))/bin:$$PATH" CXX="$(tools)/c++" CC="$(tools)/c++" CUDA_HOME="$(tools)" \
	TORCH_CUDA_ARCH_LIST="$(ARCHITECTURES)" \
	$(python) -m torchmask._build.wheel dist $(TORCHES:%="$(VENV)/torch-%/torch")

test-wheel: wheel $(VENV)/has-test
	$(pytest) tests/install/test_wheel.py --wheel dist/*manylinux*.whl

$(VENV)/torch-%/torch: | $(VENV)/ready
	$(python) -m pip install --no-deps --no-compile --upgrade --target "$(@D)" "torch==$*"
$(VENV)/manylinux/c++: tools/manylinux-c++ | $(VENV)/ready
	$(call conda_forge,$(@D)) cuda-nvcc=12.8 gxx_linux-64=12 sysroot_linux-64=2.28
	$(call conda_forge,$(@D)/oldest) libstdcxx-ng=8.5
	cp $< "$@"

# Compiles and links for every architecture, with no GPU.
cuda-library: $(VENV)/has-test
	TORCH_CUDA_ARCH_LIST="$(ARCHITECTURES)" $(python) -m torchmask build --only cuda

# Builds the CPU library with each of these from conda-forge, and tests its kernels. gcc 10 lacks the
# C++20 of the latest releases of torch, so this uses the oldest.
test-compilers:
	$(MAKE) test-with-gcc-10 test-with-gcc-11.2 test-with-clang VENV=.venv-$(OLDEST_TORCH) TORCH=$(OLDEST_TORCH)

test-with-%: $(VENV)/has-test $(VENV)/%/c++
	export TORCH_EXTENSIONS_DIR="$(abspath $(VENV))/$*/cache" CXX="$(abspath $(VENV))/$*/c++" && \
	$(python) -m torchmask build --only cpu && OMP_WAIT_POLICY=passive $(pytest) --numprocesses=auto \
	-m "not cuda and not slow" tests/dropout tests/masks tests/index tests/stress/test_cpu_paths.py

conda_forge = micromamba create --yes --prefix "$(abspath $(1))" --override-channels --channel conda-forge
$(VENV)/gcc-%/c++: | $(VENV)/ready
	$(call conda_forge,$(@D)) gxx_linux-64=$*
	ln -s bin/x86_64-conda-linux-gnu-c++ "$@"
$(VENV)/clang/c++: | $(VENV)/ready
	$(call conda_forge,$(@D)) clangxx
	ln -s bin/clang++ "$@"

test-torch-range:
	$(MAKE) test VENV=.venv-$(OLDEST_TORCH) TORCH=$(OLDEST_TORCH)
	$(MAKE) test VENV=.venv-$(NEWEST_TORCH) TORCH=$(NEWEST_TORCH)

sanitized = TORCH_EXTENSIONS_DIR="$(abspath $(VENV))/sanitized" CXX="$(CURDIR)/tests/sanitizing-c++" \
	LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0
sanitize-cpu: $(VENV)/has-test
	$(sanitized) $(python) -m torchmask build --only cpu
	$(sanitized) $(pytest) --capture=sys -m "not cuda and not slow" \
	tests/dropout tests/lora tests/masks tests/index tests/routes/test_indexing.py tests/stress tests/stack/test_special_tensors.py

# Without torch's caching allocator, each tensor has bounds that the tools can see.
sanitize-gpu: $(addprefix sanitize-gpu-,memcheck racecheck initcheck synccheck)
sanitize-gpu-%: $(VENV)/has-test
	$(python) -m torchmask build
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $* --error-exitcode 1 \
	$(pytest) -q tests/stress/test_every_kernel.py -k agrees

$(VENV)/ready:
	$(PYTHON) -m venv "$(VENV)"
	$(PYTHON) -c 'import sys; print("import site", *(f"site.addsitedir({p!r})" for p in sys.path if p.endswith("-packages")), sep="; ")' \
	> "$$($(python) -c 'import site; print(site.getsitepackages()[0])')/outer.pth"
	$(python) -m pip install "setuptools>=77" $(if $(TORCH),"torch==$(TORCH).*")
	touch "$@"

$(VENV)/has-%: $(VENV)/ready pyproject.toml
	$(python) -m pip install --no-build-isolation --editable ".[$*$(nvcc_extra)]"
	touch "$@"
