# Leaves in THRUD_CUDA_ARCHS the architectures to build, such as "80;90a", or nothing for the CPU
# alone, and sets CMAKE_CUDA_COMPILER. They come from the cache variable of that name, or else the
# environment, or else this machine's GPUs. "cmake -P" on this file shows the choice.
cmake_policy(VERSION 3.24)

set(THRUD_CUDA_ARCHS "" CACHE STRING "Such as 80;90, or none. Empty: this machine's GPUs")

function(thrud_find_nvcc result)
  if(CMAKE_CUDA_COMPILER)
    set(${result} "${CMAKE_CUDA_COMPILER}" PARENT_SCOPE)
  elseif(NOT "$ENV{CUDACXX}" STREQUAL "")
    set(${result} "$ENV{CUDACXX}" PARENT_SCOPE)
  else()
    find_program(found nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda
                 PATH_SUFFIXES bin NO_CACHE)
    set(${result} "${found}" PARENT_SCOPE)
  endif()
endfunction()

# Gives nothing if the command is missing or fails.
function(thrud_output_of result)
  execute_process(COMMAND ${ARGN} OUTPUT_VARIABLE output RESULT_VARIABLE failed ERROR_QUIET
                  TIMEOUT 60)
  if(failed)
    set(output "")
  endif()
  set(${result} "${output}" PARENT_SCOPE)
endfunction()

function(thrud_detect_gpus result nvcc)
  thrud_output_of(answer nvidia-smi --query-gpu=compute_cap --format=csv,noheader)
  if(NOT answer MATCHES "[0-9]" AND nvcc)
    # Some Jetsons have no nvidia-smi. This is what nvcc's own -arch=native asks.
    cmake_path(REPLACE_FILENAME nvcc __nvcc_device_query OUTPUT_VARIABLE query)
    thrud_output_of(answer "${query}")
  endif()
  string(REPLACE "." "" answer "${answer}")
  string(REGEX MATCHALL "[0-9]+" capabilities "${answer}")

  set(served "")
  foreach(capability IN LISTS capabilities)
    if(capability LESS 80)
      message(WARNING "Thrud needs sm_80 or later, and is not built for the sm_${capability} GPU.")
    elseif(NOT nvcc)
      message(WARNING "There is an sm_${capability} GPU but no nvcc, so Thrud is built for the CPU "
                      "alone. Install the CUDA toolkit, put nvcc on PATH and build again.")
    else()
      list(APPEND served ${capability})
    endif()
  endforeach()
  set(${result} "${served}" PARENT_SCOPE)
endfunction()

# Takes 90, 9.0, 90a, 100f and sm_90. "120ptx" is PTX, which the driver of any later GPU compiles.
# "80@90" and "120@90" are for tests: those GPUs' kernels, made to run on sm_90.
function(thrud_checked_architecture result given nvcc)
  string(REGEX REPLACE "sm_|\\." "" entry "${given}")
  if(NOT entry MATCHES "^([0-9][0-9][0-9]?)([af]|ptx|@[0-9]+)?$")
    message(FATAL_ERROR "THRUD_CUDA_ARCHS has \"${given}\", which is not an architecture. Give "
                        "numbers such as \"80;90\", or \"none\" for the CPU alone.")
  endif()
  set(number ${CMAKE_MATCH_1})
  if(number LESS 80)
    message(FATAL_ERROR "THRUD_CUDA_ARCHS has ${given}, but Thrud needs 80 or later.")
  endif()
  if(NOT nvcc)
    message(FATAL_ERROR "THRUD_CUDA_ARCHS has ${given}, but nvcc was not found. Put it on PATH, or "
                        "set THRUD_CUDA_ARCHS=none for the CPU alone.")
  endif()
  set(oldest 12.5) # The first with cudaGetDriverEntryPointByVersion.
  thrud_output_of(version "${nvcc}" --version)
  if(version MATCHES "release ([0-9.]+)" AND CMAKE_MATCH_1 VERSION_LESS oldest)
    message(FATAL_ERROR "${nvcc} is from CUDA ${CMAKE_MATCH_1}, but Thrud needs ${oldest} or later. "
                        "Install a newer CUDA toolkit, or set THRUD_CUDA_ARCHS=none for the CPU alone.")
  endif()
  thrud_output_of(known "${nvcc}" --list-gpu-code)
  string(REGEX MATCHALL "[0-9]+" known "${known}")
  if(NOT number IN_LIST known)
    list(JOIN known ", " known)
    message(FATAL_ERROR "${nvcc} cannot build for sm_${number} (it knows: ${known}). Install a "
                        "newer CUDA toolkit, or set THRUD_CUDA_ARCHS=none for the CPU alone.")
  endif()

  if(entry MATCHES "@|ptx$|^...f$")
    set(${result} ${entry} PARENT_SCOPE)
  elseif(number EQUAL 90)
    set(${result} 90a PARENT_SCOPE) # wgmma needs it.
  else()
    set(${result} ${number} PARENT_SCOPE)
  endif()
endfunction()

function(thrud_choose_architectures)
  thrud_find_nvcc(nvcc)
  set(wanted "${THRUD_CUDA_ARCHS}")
  if(wanted STREQUAL "")
    set(wanted "$ENV{THRUD_CUDA_ARCHS}")
  endif()
  string(TOLOWER "${wanted}" wanted)
  string(REGEX MATCHALL "[^;, \t\r\n\"']+" wanted "${wanted}")
  if(wanted STREQUAL "")
    thrud_detect_gpus(wanted "${nvcc}")
  elseif(wanted STREQUAL "none")
    set(wanted "")
  endif()

  set(chosen "")
  foreach(given IN LISTS wanted)
    thrud_checked_architecture(architecture "${given}" "${nvcc}")
    list(APPEND chosen ${architecture})
  endforeach()
  list(REMOVE_DUPLICATES chosen)
  list(SORT chosen COMPARE NATURAL)
  foreach(architecture IN LISTS chosen)
    if(architecture MATCHES "(.+)@(.+)" AND CMAKE_MATCH_1 GREATER CMAKE_MATCH_2
       AND NOT chosen STREQUAL architecture)
      message(FATAL_ERROR "THRUD_CUDA_ARCHS has ${architecture}, which must be built alone.")
    endif()
  endforeach()
  set(THRUD_CUDA_ARCHS "${chosen}" PARENT_SCOPE)
  if(chosen)
    set(CMAKE_CUDA_COMPILER "${nvcc}" CACHE FILEPATH "The CUDA compiler")
    message(STATUS "Thrud: building for the CPU and CUDA architectures ${chosen}")
  else()
    message(STATUS "Thrud: building for the CPU alone")
  endif()
endfunction()

thrud_choose_architectures()
