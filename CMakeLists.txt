cmake_minimum_required(VERSION 3.25)
project(hotlayers VERSION 0.2.0 LANGUAGES CXX)

option(HOTLAYERS_CUDA "Build the CUDA backend if there is a CUDA toolkit" ON)
option(HOTLAYERS_TESTS "Build the C++ tests" OFF)
option(HOTLAYERS_TORCH "Build the PyTorch operators" OFF)
# clang-tidy reads the tests' build, and cannot read GCC's precompiled headers.
set(CMAKE_DISABLE_PRECOMPILE_HEADERS ${HOTLAYERS_TESTS})
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  set(HOTLAYERS_CPU_ARCH x86-64-v3 CACHE STRING "The -march of the CPU backend")
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")

# Eigen, CUTLASS, JSON and torch may come from Python packages. Those of pip's isolated build are in
# CMAKE_PREFIX_PATH, and not beside the interpreter.
find_package(Python COMPONENTS Interpreter)
set(site_packages ${CMAKE_PREFIX_PATH} ${Python_SITELIB})
list(TRANSFORM site_packages APPEND /cmeel.prefix OUTPUT_VARIABLE eigen_prefixes)
find_package(Eigen3 REQUIRED NO_MODULE HINTS ${eigen_prefixes})
find_path(NLOHMANN_JSON_INCLUDE_DIR nlohmann/json.hpp REQUIRED
  HINTS ${site_packages} PATH_SUFFIXES nlohmann_json/include)
find_package(OpenMP REQUIRED COMPONENTS CXX)
include(GNUInstallDirs)
include(cmake/cuda.cmake)
include(cmake/exports.cmake)

# What the library's sources, and the tests of its insides, compile with.
add_library(hotlayers_private INTERFACE)
target_include_directories(hotlayers_private INTERFACE include src)
target_compile_definitions(hotlayers_private INTERFACE
  HOTLAYERS_HAS_CUDA=$<BOOL:${HOTLAYERS_CUDA_BUILD}> EIGEN_DONT_PARALLELIZE)
target_link_libraries(hotlayers_private INTERFACE Eigen3::Eigen OpenMP::OpenMP_CXX)
if(HOTLAYERS_CPU_ARCH)
  target_compile_options(hotlayers_private INTERFACE
    "$<$<COMPILE_LANGUAGE:CXX>:-march=${HOTLAYERS_CPU_ARCH}>")
endif()

add_subdirectory(src)

add_library(hotlayers SHARED)
add_library(hotlayers::hotlayers ALIAS hotlayers)
target_include_directories(hotlayers PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(hotlayers PUBLIC cxx_std_20)
target_link_libraries(hotlayers PRIVATE ${HOTLAYERS_OBJECTS})
# A minor release may add members to the arguments' structs, so it needs a recompile.
set_target_properties(hotlayers PROPERTIES
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
hotlayers_export_only(hotlayers ${PROJECT_SOURCE_DIR}/cmake/hotlayers.map)

add_subdirectory(bindings/tensorrt)
if(HOTLAYERS_TORCH)
  add_subdirectory(bindings/torch)
endif()
if(HOTLAYERS_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
include(cmake/install.cmake)
