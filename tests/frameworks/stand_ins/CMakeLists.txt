# Stand-ins for NVIDIA's libraries, and the Python environments that use them. Only for tests.
set(deps ${PROJECT_BINARY_DIR}/deps)
set(CMAKE_CXX_VISIBILITY_PRESET default)

# add_stand_in(NAME SOURCE...): the part of libNAME that is written by hand.
function(add_stand_in name)
  add_library(stand_in_${name} STATIC ${ARGN})
  target_include_directories(stand_in_${name} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_include_directories(stand_in_${name} SYSTEM PRIVATE ${deps}/cuda-headers/include
    ${deps}/cuda-headers/targets/x86_64-linux/include)
  # A definition that differs from NVIDIA's declaration would be an overload, and never be called.
  target_compile_options(stand_in_${name} PRIVATE -Werror=missing-declarations)
  set(stand_ins ${stand_ins} stand_in_${name} PARENT_SCOPE)
endfunction()

add_stand_in(cudart
  cudart/device.cc cudart/graph.cc cudart/kernel.cc cudart/memory.cc cudart/runtime.cc
  cudart/stream.cc)
add_stand_in(cublas cublas.cc)
add_stand_in(cublasLt cublas_lt.cc)
add_stand_in(cudnn cudnn.cc)
add_stand_in(nccl nccl.cc)

# add_environment(NAME LISTS list... ARGUMENTS argument...): makes build/NAME, and makes it again
# when one of those lists in deps/ has been installed anew.
function(add_environment name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "LISTS;ARGUMENTS")
  list(TRANSFORM arg_LISTS PREPEND ${deps}/installed/)
  set(prefix ${PROJECT_BINARY_DIR}/${name})
  add_custom_command(OUTPUT ${prefix}/assembled
    COMMAND ${deps}/venv/bin/python ${CMAKE_CURRENT_SOURCE_DIR}/assemble.py ${prefix}
      --compiler ${CMAKE_CXX_COMPILER} --archives ${CMAKE_CURRENT_BINARY_DIR} ${arg_ARGUMENTS}
    # This proves that PyTorch loads, and caches its bytecode for tests that write none.
    COMMAND ${prefix}/bin/python -c "import torch._dynamo"
    COMMAND ${CMAKE_COMMAND} -E touch ${prefix}/assembled
    DEPENDS assemble.py load_stand_ins.py ${stand_ins} ${arg_LISTS}
    COMMENT "Assembling build/${name}"
    VERBATIM)
  add_custom_target(${name} DEPENDS ${prefix}/assembled)
endfunction()

add_environment(frameworks LISTS frameworks-pytorch.wheels ARGUMENTS --packages ${deps}/pytorch)
add_environment(engines
  LISTS frameworks-pytorch.wheels engines-vllm.wheels engines-llama.conda
  ARGUMENTS --packages ${deps}/pytorch ${deps}/vllm --programs ${deps}/llama)
