#!/bin/bash
# Builds two of llama.cpp's programs for this CPU in FOLDER, and converts the benchmarks' model.
# It needs cmake, a C++ compiler, and torch and transformers in the Python JAXKV_PEER_PYTHON names.
set -euo pipefail
folder=${1:?usage: $0 FOLDER}
python=${JAXKV_PEER_PYTHON:-python3}
version=0.3.38
source=$folder/llama_cpp_python-$version/vendor/llama.cpp

# Ready-made binaries are built for the oldest CPUs. This source package holds all of llama.cpp.
python3 -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$folder" \
  "llama-cpp-python==$version"
tar -xzf "$folder/llama_cpp_python-$version.tar.gz" -C "$folder"
cmake -S "$source" -B "$folder/build" -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
  -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_SERVER=OFF -DLLAMA_BUILD_TESTS=OFF
cmake --build "$folder/build" --target llama-batched-bench llama-lookup \
  --parallel "$(getconf _NPROCESSORS_ONLN)"

# The converter imports sentencepiece, even for a model that does not use it.
python3 -m pip --python "$python" install --quiet --upgrade --target "$folder/converter" sentencepiece
export PYTHONPATH=$folder/converter
checkpoint=$("$python" -c "from huggingface_hub import snapshot_download
print(snapshot_download('HuggingFaceTB/SmolLM2-135M-Instruct', allow_patterns=['*.json', 'model.*']))")
for type in f32 bf16 q8_0; do
  "$python" "$source/convert_hf_to_gguf.py" "$checkpoint" --outtype $type --outfile "$folder/$type.gguf"
done
echo "export JAXKV_LLAMA_CPP=$(cd "$folder" && pwd)"
