add_library(hotlayers_host OBJECT
  core/check.cpp
  core/context.cpp
  core/gather_table.cpp
  core/sites.cpp
  core/tensor.cpp
  ops/sparse_conv/cpu.cpp
  ops/sparse_conv/sparse_conv.cpp
  ops/sparse_conv/tuning.cpp
  ops/sparse_map/cpu.cpp
  ops/sparse_map/sparse_map.cpp
  ops/sparse_map/window.cpp)
target_link_libraries(hotlayers_host PUBLIC hotlayers_private)
set_property(SOURCE core/context.cpp PROPERTY COMPILE_DEFINITIONS
  HOTLAYERS_VERSION="${PROJECT_VERSION}" HOTLAYERS_CUDA_BUILD="${HOTLAYERS_CUDA_BUILD}")
set(objects hotlayers_host)

if(HOTLAYERS_CUDA_BUILD)
  add_library(hotlayers_cuda OBJECT
    gpu/copy_matrix.cu
    gpu/gather_gemm/column_sums.cu
    gpu/gather_gemm/parameters.cu
    gpu/runtime.cu
    gpu/sites.cu
    ops/sparse_conv/autotune.cpp
    ops/sparse_conv/cuda.cpp
    ops/sparse_conv/resident.cu
    ops/sparse_conv/streamed.cu
    ops/sparse_map/build_map.cu
    ops/sparse_map/find_sites.cu
    ops/sparse_map/read_pairs.cu)

  add_library(hotlayers_hopper OBJECT ops/sparse_conv/hopper.cu)
  set_target_properties(hotlayers_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)

  foreach(target hotlayers_cuda hotlayers_hopper)
    target_link_libraries(${target} PUBLIC hotlayers_private CUDA::cudart_static)
    target_include_directories(${target} SYSTEM PRIVATE ${CUTLASS_INCLUDE_DIR})
    target_compile_options(${target} PRIVATE
      "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>")
    list(APPEND objects ${target})
  endforeach()
endif()

set(HOTLAYERS_OBJECTS ${objects} PARENT_SCOPE)
