// The arithmetic of the kernels, written once. `L` supplies the lanes: Highway's for each SIMD
// target, or portable ones for CUDA and for tails. Every operation is a single IEEE operation, and
// the build forbids contraction, so all of them give the same bits.
//
// There is no include guard, because a template takes the instruction set of the point where it is
// defined. The includer opens a namespace, includes kernel/args.h and defines CT_LANE_FUNCTION.

template <typename L>
struct ElementwiseOps {
  using F = L::Floats;
  using U = L::Words;

  static constexpr float kMinNormal = 0x1p-126F;

  static CT_LANE_FUNCTION F Load(const float* source) { return L::Load(source); }
  static CT_LANE_FUNCTION F Load(const Fp16* source) { return L::LoadFp16(&source->bits); }
  static CT_LANE_FUNCTION F Load(const Bf16* source) {
    return L::AsFloats(L::ShiftLeft16(L::LoadWords(&source->bits)));
  }

  // Rounding adds to the bits, which would carry some NaNs into zero or infinity.
  static CT_LANE_FUNCTION U ToBitsWithQuietNan(F value) {
    return L::AsWords(L::IfEqual(value, value, value, L::AsFloats(L::Word(0x7fc00000))));
  }

  // Rounds to nearest even, as PyTorch does.
  static CT_LANE_FUNCTION void Store(F value, float* destination) { L::Store(value, destination); }
  static CT_LANE_FUNCTION void Store(F value, Fp16* destination) {
    L::StoreFp16(value, &destination->bits);
  }
  static CT_LANE_FUNCTION void Store(F value, Bf16* destination) {
    const U bits = ToBitsWithQuietNan(value);
    const U odd = L::And(L::ShiftRight16(bits), L::Word(1));
    L::StoreWords(L::ShiftRight16(L::Add(L::Add(bits, L::Word(0x7fff)), odd)), &destination->bits);
  }

  static CT_LANE_FUNCTION F LoadMaster(const float* weight, const void* /*master*/, int64_t i) {
    return L::Load(weight + i);
  }
  static CT_LANE_FUNCTION void StoreMaster(F value, float* weight, void* /*master*/, int64_t i) {
    L::Store(value, weight + i);
  }

  // A bf16 weight is the master's upper half, rounded; the remainder is its lower half. Ties round
  // away from zero, so the remainder's top bit alone says whether the upper half was rounded up.
  static CT_LANE_FUNCTION F LoadMaster(const Bf16* weight, const void* master, int64_t i) {
    const U low = L::LoadWords(static_cast<const uint16_t*>(master) + i);
    const U carry = L::And(L::Add(low, low), L::Word(0x10000));
    return L::AsFloats(L::Add(L::Sub(L::ShiftLeft16(L::LoadWords(&weight[i].bits)), carry), low));
  }
  static CT_LANE_FUNCTION void StoreMaster(F value, Bf16* weight, void* master, int64_t i) {
    const U bits = ToBitsWithQuietNan(value);
    L::StoreWords(L::ShiftRight16(L::Add(bits, L::Word(0x8000))), &weight[i].bits);
    L::StoreWords(bits, static_cast<uint16_t*>(master) + i);
  }

  // An fp16 weight that is not its master's rounding was written by the caller, and replaces the
  // master. That also lets a new master start as zeros.
  static CT_LANE_FUNCTION F LoadMaster(const Fp16* weight, const void* master, int64_t i) {
    const F rounded = Load(weight + i);
    const F exact = L::Load(static_cast<const float*>(master) + i);
    return L::IfEqual(L::RoundToFp16(exact), rounded, exact, rounded);
  }
  static CT_LANE_FUNCTION void StoreMaster(F value, Fp16* weight, void* master, int64_t i) {
    Store(value, weight + i);
    L::Store(value, static_cast<float*>(master) + i);
  }

  // A moment whose gradient stays zero would decay to a denormal and remain one, and denormals are
  // slow on a CPU. Hardware flush modes differ between processors, so the rule is explicit.
  static CT_LANE_FUNCTION F FlushDenormal(F value) {
    return L::ZeroIfSmaller(value, L::Float(kMinNormal));
  }

  struct Step {
    F moment1;
    F moment2;
    F direction;
  };

  static CT_LANE_FUNCTION Step ComputeAdamStep(const UpdateArgs& args, int64_t i, F g, F m) {
    const UpdateScalars& s = args.scalars;
    const F v = FlushDenormal(L::Fma(L::Mul(g, L::Float(s.one_minus_beta2)), g,
                                     L::Mul(L::Load(args.moment2 + i), L::Float(s.beta2))));
    F direction = L::Div(m, L::Fma(L::Sqrt(v), L::Float(s.inverse_sqrt_bias2), L::Float(s.eps)));
    // A variance that was frozen at zero would give a step of momentum / eps.
    if (s.one_minus_beta2 == 0) direction = L::IfEqual(v, L::Float(0), v, direction);
    return {m, v, direction};
  }

  static CT_LANE_FUNCTION Step ComputeSgdStep(const UpdateScalars& s, F g, F m) {
    return {m, m, L::Fma(m, L::Float(s.momentum_factor), L::Mul(g, L::Float(s.gradient_factor)))};
  }

  template <typename Gradient>
  static CT_LANE_FUNCTION Step ComputeStep(const UpdateArgs& args, int64_t i, F master) {
    const UpdateScalars& s = args.scalars;
    F g = L::Mul(Load(static_cast<const Gradient*>(args.gradient) + i), L::Float(s.gradient_scale));
    if (s.clamp != 0) g = L::Clamp(g, L::Float(-s.clamp), L::Float(s.clamp));
    // Zero times an infinite weight, such as a learned mask's, would be NaN.
    if (s.l2 != 0) g = L::Fma(master, L::Float(s.l2), g);
    const F m = FlushDenormal(L::Fma(L::Load(args.moment1 + i), L::Float(s.beta1),
                                     L::Mul(g, L::Float(s.one_minus_beta1))));

    Step step =
        s.rule == KernelRule::kSgd ? ComputeSgdStep(s, g, m) : ComputeAdamStep(args, i, g, m);
    if (s.direction_decay != 0) {
      step.direction = L::Fma(master, L::Float(s.direction_decay), step.direction);
    }
    return step;
  }

  template <typename Weight, typename Gradient, UpdatePhase kPhase = UpdatePhase::kUpdate>
  static CT_LANE_FUNCTION void Update(const UpdateArgs& args, int64_t i) {
    auto* weight = static_cast<Weight*>(args.weight);
    const F master =
        kPhase == UpdatePhase::kMoments ? L::Float(0) : LoadMaster(weight, args.master, i);
    const Step step = ComputeStep<Gradient>(args, i, master);
    if constexpr (kPhase != UpdatePhase::kMaster) {
      L::Store(step.moment1, args.moment1 + i);
      if (args.dtypes.moment_count > 1) L::Store(step.moment2, args.moment2 + i);
    }
    if constexpr (kPhase != UpdatePhase::kMoments) {
      StoreMaster(L::Fma(step.direction, L::Float(-args.scalars.step_size),
                         L::Mul(master, L::Float(args.scalars.decay))),
                  weight, args.master, i);
    }
  }

  template <typename Source, typename Destination>
  static CT_LANE_FUNCTION void Sum(const SumArgs& args, int64_t i) {
    const Source* source = static_cast<const Source*>(args.source) + i;
    F sum = Load(source);
    for (int array = 1; array < args.array_count; ++array) {
      sum = L::Add(sum, Load(source + array * args.element_count));
    }
    Store(sum, static_cast<Destination*>(args.sum) + i);
  }

  // Returns the values whose norm is computed. For a gradient, they are the stored new sum.
  template <typename Weight, typename Gradient>
  static CT_LANE_FUNCTION F ComputeNormOperand(const UpdateArgs& args, int64_t i) {
    const F master = LoadMaster(static_cast<const Weight*>(args.weight), args.master, i);
    return args.phase == UpdatePhase::kWeightNorm
               ? master
               : ComputeStep<Gradient>(args, i, master).direction;
  }

  template <typename Weight, typename Gradient>
  static CT_LANE_FUNCTION F ComputeNormOperand(const AccumulateArgs& args, int64_t i) {
    F value = Load(static_cast<const Weight*>(args.source) + i);
    if (args.sum != nullptr) {
      Gradient* sum = static_cast<Gradient*>(args.sum) + i;
      Store(args.overwrite ? value : L::Add(Load(sum), value), sum);
      if (!args.overwrite) value = Load(sum);
    }
    return value;
  }

  template <typename Weight, typename Gradient, typename Args>
  static CT_LANE_FUNCTION void AddSquares(const Args& args, int64_t i, float* squares) {
    const F value = ComputeNormOperand<Weight, Gradient>(args, i);
    L::Store(L::Fma(value, value, L::Load(squares)), squares);
  }
};
