# A file's name gives its backend. Host code that calls the GPU is in cuda*.cpp or autotune.cpp, and
# kernels that need sm_90a are in *hopper.cu.
file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS *.cpp)
file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS *.cu cuda*.cpp autotune.cpp)
file(GLOB_RECURSE hopper_sources CONFIGURE_DEPENDS *hopper.cu)
list(REMOVE_ITEM host_sources ${cuda_sources})
list(REMOVE_ITEM cuda_sources ${hopper_sources})

add_library(hotlayers_host OBJECT ${host_sources})
target_link_libraries(hotlayers_host PUBLIC hotlayers_private)
target_include_directories(hotlayers_host SYSTEM PRIVATE ${NLOHMANN_JSON_INCLUDE_DIR})
target_precompile_headers(hotlayers_host PRIVATE
  <algorithm> <cmath> <functional> <optional> <sstream> <variant> <vector> <Eigen/Core>)
# Or a loop that compares floats is not vectorised. No result changes.
target_compile_options(hotlayers_host PRIVATE -fno-trapping-math)
set_property(SOURCE core/context.cpp PROPERTY COMPILE_DEFINITIONS
  HOTLAYERS_VERSION="${PROJECT_VERSION}" HOTLAYERS_CUDA_BUILD="${HOTLAYERS_CUDA_BUILD}")
set(objects hotlayers_host)

if(HOTLAYERS_CUDA_BUILD)
  add_library(hotlayers_cuda OBJECT ${cuda_sources})
  set(cuda_targets hotlayers_cuda)
  if(HOTLAYERS_HOPPER)
    add_library(hotlayers_hopper OBJECT ${hopper_sources})
    set_target_properties(hotlayers_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
    list(APPEND cuda_targets hotlayers_hopper)
  endif()

  foreach(target IN LISTS cuda_targets)
    target_link_libraries(${target} PUBLIC hotlayers_private CUDA::cudart_static ${CMAKE_DL_LIBS})
    target_include_directories(${target} SYSTEM PRIVATE ${CUTLASS_INCLUDE_DIR})
    target_compile_options(${target} PRIVATE
      "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>")
    list(APPEND objects ${target})
  endforeach()
endif()

set(HOTLAYERS_OBJECTS ${objects} PARENT_SCOPE)
