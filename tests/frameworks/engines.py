"""Real vLLM and llama.cpp in a slice. They are too large for CI: `make test-engines` runs this."""

import json
import re
import shlex
import socket
import struct
from http.client import HTTPConnection

import pytest
from support import BUILD, ROOT, GiB, MiB, agent, require, require_root, wait_until

ENGINES = BUILD / "engines"
LLAMA = BUILD / "deps/llama/bin"
START_TIME = 900
pytestmark = pytest.mark.timeout(START_TIME + 300)

# A network and a /dev of its own, for an engine that listens on ports and runs NVIDIA's ptxas.
APART = """
ip link set lo up
mkdir dev && mount -t tmpfs tmpfs dev && mkdir dev/shm && ln -s /proc/self/fd dev/fd
for node in null zero urandom; do touch dev/$node && mount --bind /dev/$node dev/$node; done
mount --rbind dev /dev
exec "$@"
"""

MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 2,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "torch_dtype": "bfloat16",
    "tie_word_embeddings": True,
}


@pytest.fixture(autouse=True)
def _assembled():
    require((ENGINES / "assembled").exists(), "needs `make test-engines`")


def documented_commands():
    """Each different `gpuslice run` of vLLM in the README, the docs and the manual."""
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("man/*.in")]
    text = "\n".join(page.read_text() for page in pages).replace("\\-", "-")
    return sorted(set(re.findall(r"gpuslice run .* -- vllm serve my-model.*", text)))


class Vllm:
    """A documented command, with only the words added that a model with no weights needs."""

    def __init__(self, box, command, directory):
        require_root()
        (directory / "my-model").mkdir()
        (directory / "my-model/config.json").write_text(json.dumps(MODEL))
        self.socket, self.log = box.directory / "tmp/vllm", directory / "log"
        words = ["--load-format=dummy", "--skip-tokenizer-init", f"--uds={self.socket}"]
        env = {
            "PATH": f"{ENGINES}/bin:{box.env['PATH']}",
            "HOME": directory.parent,  # The tests share what vLLM has compiled.
            "HF_HUB_OFFLINE": 1,
            "VLLM_NO_USAGE_STATS": 1,
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "VLLM_USE_FLASHINFER_SAMPLER": 0,
        }
        apart = ["unshare", "--net", "--mount", "sh", "-ec", APART, "sh"]
        with self.log.open("w") as log:
            how = {"env": env, "cwd": directory, "stdout": log, "stderr": log}
            self.process = box.popen(*apart, *shlex.split(command), *words, **how)

    def ask(self, path, body=None):
        connection = HTTPConnection("localhost")
        with socket.socket(socket.AF_UNIX) as connection.sock:
            connection.sock.connect(str(self.socket))
            headers = {"Content-Type": "application/json"}
            connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
            return json.load(connection.getresponse())

    def is_serving(self):
        assert self.process.poll() is None, self.log.read_text()[-8000:]
        return "Application startup complete" in self.log.read_text()


# Two more come from the table under "Sizing vLLM", in docs/guides/vllm.md.
SIZED = "gpuslice run --memory {} -- vllm serve my-model --gpu-memory-utilization {}"
CASES = [(command, "300MiB") for command in documented_commands()]
CASES += [(SIZED.format("4G", 0.85), "300MiB"), (SIZED.format("2G", 0.55), "600MiB")]


@pytest.mark.parametrize(("command", "context"), CASES)
def test_vllm_serves_as_documented(machine, command, context, tmp_path):
    m = machine(context_memory=context)
    vllm = Vllm(m, command, tmp_path)
    wait_until(vllm.is_serving, "vLLM to start", START_TIME)
    request = {"model": "my-model", "prompt": [5, 6, 7], "max_tokens": 8, "temperature": 0}
    assert vllm.ask("/v1/completions", request)["usage"]["completion_tokens"] == 8

    ((name, entry),) = agent.slices(m).items()
    held = sum(m.held(pid=pid) for pid in entry["pids"])
    (gpu,) = entry["gpus"]
    print(f"holds {held // MiB} MiB of {gpu['memory_limit'] // MiB}; {gpu['refusals']} refusals")
    assert 0.75 * gpu["memory_limit"] < held == gpu["memory_used"] <= gpu["memory_limit"]
    m.run("gpuslice", "stop", name, check=True)
    wait_until(lambda: not agent.slices(m), "the slice to end")


def test_vllms_default_leaves_a_small_slice_no_room_for_the_context(machine, tmp_path):
    vllm = Vllm(machine(), "gpuslice run --memory 2G -- vllm serve my-model", tmp_path)
    assert vllm.process.wait(START_TIME) != 0
    assert "is less than desired GPU memory utilization (0.92" in vllm.log.read_text()


def write_gguf(path):
    """A llama of 2.3 GiB in 16 layers, with no vocabulary. Its weights are a hole in the file."""
    width, inner, layers, words = 2048, 8192, 16, 32000
    u32, f32, text = 4, 6, 8

    def string(value):
        return struct.pack("<Q", len(value)) + value.encode()

    numbers = {
        "vocab_size": words,
        "context_length": 32768,
        "embedding_length": width,
        "block_count": layers,
        "feed_forward_length": inner,
        "attention.head_count": 16,
        "attention.head_count_kv": 16,
    }
    settings = {f"llama.{key}": struct.pack("<II", u32, value) for key, value in numbers.items()}
    settings["llama.attention.layer_norm_rms_epsilon"] = struct.pack("<If", f32, 1e-5)
    settings["general.architecture"] = struct.pack("<I", text) + string("llama")
    settings["tokenizer.ggml.model"] = struct.pack("<I", text) + string("none")

    layer = dict.fromkeys(["attn_norm", "ffn_norm"], (width,))
    layer |= dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_output"], (width, width))
    layer |= {"ffn_gate": (width, inner), "ffn_up": (width, inner), "ffn_down": (inner, width)}
    tensors = {"token_embd": (width, words), "output_norm": (width,), "output": (width, words)}
    tensors |= {f"blk.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}

    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(settings))
    header += b"".join(string(key) + value for key, value in settings.items())
    offset = 0
    for name, shape in tensors.items():
        is_half = len(shape) == 2  # Vectors have 32 bits for each value, and matrices 16.
        header += string(f"{name}.weight")
        header += struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, is_half, offset)
        offset += 2 * shape[0] * shape[1] if is_half else 4 * shape[0]
    with path.open("wb") as file:
        file.write(header)
        file.truncate(-(-len(header) // 32) * 32 + offset)


@pytest.fixture
def llama(machine, tmp_path):
    """Runs one of llama.cpp's programs in a slice."""
    m = machine()
    write_gguf(tmp_path / "model.gguf")
    env = {"LD_LIBRARY_PATH": f"{m.env['LD_LIBRARY_PATH']}:{ENGINES}/stand-ins"}

    def run(options, program, *words):
        command = [LLAMA / program, "--model", tmp_path / "model.gguf", *words]
        return agent.run(m, options, *command, env=env, timeout=300)

    run.peak = lambda: m.inspect()["gpus"][0]["memory_peak"]
    return run


BENCHMARK = ("llama-bench", "-p", "64", "-n", "16", "-r", "1", "-o", "json")


def test_llama_cpp_generates_in_a_quarter(llama, mode):
    done = llama(f"--share 1/4 --mode {mode}", *BENCHMARK)
    assert done.returncode == 0, done.stderr
    assert "is not" not in done.stderr
    runs = [(run["backends"], run["n_prompt"], run["n_gen"]) for run in json.loads(done.stdout)]
    assert runs == [("CUDA", 64, 0), ("CUDA", 0, 16)]
    assert 2 * GiB < llama.peak() < 4 * GiB


def test_llama_cpp_is_refused_a_model_that_is_larger_than_its_slice(llama):
    done = llama("--memory 2G", *BENCHMARK)
    assert done.returncode == 1
    assert "gpuslice" in done.stderr and "out of memory" in done.stderr
    assert llama.peak() < GiB


def test_llama_cpp_fits_its_layers_to_the_slice(llama):
    def layers(memory):
        done = llama(f"--memory {memory}", "llama-fit-params")
        assert done.returncode == 0, done.stderr
        return int(re.search(r"-ngl (\S+)", done.stdout)[1])

    assert 0 < layers("2G") < layers("3G") < 17
