from tests.kernels.test_kimi_k3 import check_blend_norm, check_situ, check_situ_experts


def test_situ(native):
    check_situ(native())
    for tokens in 1, 40:
        check_situ_experts(native(), tokens)


def test_blend_norm(native):
    check_blend_norm(native())
