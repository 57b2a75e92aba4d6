// Makes the int8 kernels compile as they do for AVX-VNNI, with SIMDe's version of its one
// instruction.
#pragma once

#include <immintrin.h>
#include <simde/x86/avx512/dpbusd.h>

#define __AVXVNNI__ 1
#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
