// What every kernel starts with. The stand-in for a GPU defines KERNEL and its own CUDA built-ins.

typedef long long int64;
typedef unsigned long long uint64;

#ifndef KERNEL
#define KERNEL(name, Arguments, threads) \
    extern "C" __global__ void __launch_bounds__(threads) name(const __grid_constant__ Arguments a)
#define REQUIRE_ALIGNED(address, bytes)  // a GPU checks this itself
#endif

struct Half { unsigned short bits; };
struct BFloat { unsigned short bits; };

// From storage to the type that computes, which is exact.
__device__ inline double widen(double x) { return x; }
__device__ inline float widen(float x) { return x; }
__device__ inline float widen(BFloat x) { return __uint_as_float(unsigned(x.bits) << 16); }

__device__ inline float widen(Half x) {
#ifdef __CUDA_ARCH__
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
#else
    return host_widen_half(x.bits);
#endif
}

// And back, to nearest with ties to even.
template <typename Stored, typename Real> __device__ inline Stored narrow(Real x) { return x; }

template <> __device__ inline Half narrow<Half>(float x) {
    Half stored;
#ifdef __CUDA_ARCH__
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(stored.bits) : "f"(x));
#else
    stored.bits = host_narrow_half(x);
#endif
    return stored;
}

template <> __device__ inline BFloat narrow<BFloat>(float x) {
    BFloat stored;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(stored.bits) : "f"(x));
#else
    unsigned word = __float_as_uint(x);
    stored.bits = x != x ? 0x7FFF : (word + 0x7FFF + (word >> 16 & 1)) >> 16;
#endif
    return stored;
}

// Elements that move between memory and registers in accesses of up to 16 bytes.
template <typename T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
    T item[N];
};

template <typename T, int N> __device__ inline Pack<T, N>& pack_at(uint64 base, int64 element) {
    uint64 address = base + element * sizeof(T);
    REQUIRE_ALIGNED(address, alignof(Pack<T, N>));
    return *reinterpret_cast<Pack<T, N>*>(address);
}

// NaN if either is.
template <typename Real> __device__ inline Real maximum(Real left, Real right) {
    return left != left || left > right ? left : right;
}

// The difference of two squares, or 0 if that is negative. A `left` that has overflowed stays
// infinite. Only infinity and 0 equal their own double.
template <typename Real> __device__ inline Real excess(Real left, Real right) {
    return left == left + left ? left : left < right ? Real(0) : left - right;
}
