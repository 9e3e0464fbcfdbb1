"""What `torch.vmap` is known to batch exactly, gradients included. Anything else takes the loop."""

from fedsim.training.probing.operations import NO_GRAD, PADDED_EMBEDDING, WEIGHTED_MEAN

_SHAPES = """
    T mT shape size dim ndim ndimension numel nelement dtype device is_cuda is_floating_point
    is_complex is_nested layout __len__ __getitem__ __setitem__ view view_as reshape reshape_as
    flatten unflatten squeeze unsqueeze permute transpose t swapaxes movedim moveaxis contiguous
    expand expand_as repeat repeat_interleave tile cat concat concatenate stack hstack vstack split
    chunk unbind narrow select index_select gather flip roll pad unfold fold tril triu diag diagonal
    diag_embed pixel_shuffle pixel_unshuffle broadcast_to broadcast_tensors clone detach
"""
_TYPES_AND_CONSTANTS = """
    to type_as float double long int bool tensor as_tensor arange linspace eye zeros ones full
    zeros_like ones_like full_like new_zeros new_ones new_full new_tensor one_hot
"""
_ARITHMETIC = """
    add sub rsub mul div true_divide neg pow square sqrt rsqrt reciprocal exp expm1 log log1p log2
    abs sign floor ceil round sin cos tan sinh cosh atan atan2 erf lerp addcmul addcdiv clamp clip
    clamp_min clamp_max maximum minimum where masked_fill nan_to_num xlogy logaddexp
    __rsub__ __rdiv__ __rpow__ __floordiv__ remainder
    eq ne lt le gt ge __eq__ __invert__ __and__ __or__ logical_not logical_and logical_or isnan
    isinf isfinite
"""
_REDUCTIONS_AND_PRODUCTS = """
    sum mean prod var std var_mean std_mean max min amax amin argmax argmin any all cumsum logsumexp
    norm linalg_vector_norm linalg_norm topk sort matmul mm bmm mv dot outer einsum addmm baddbmm
    tensordot
"""
_LAYERS = """
    linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d embedding batch_norm layer_norm
    group_norm instance_norm rms_norm normalize cosine_similarity max_pool1d max_pool2d avg_pool1d
    avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool2d interpolate
    scaled_dot_product_attention multi_head_attention_forward dropout dropout1d dropout2d
    dropout3d
    relu relu6 leaky_relu prelu elu selu celu gelu silu mish glu tanh sigmoid log_sigmoid hardtanh
    hardsigmoid hardswish threshold softplus softsign softmax log_softmax
"""
_LOSSES = """
    cross_entropy nll_loss binary_cross_entropy binary_cross_entropy_with_logits mse_loss l1_loss
    smooth_l1_loss huber_loss kl_div
"""
_NAMES = (_SHAPES, _TYPES_AND_CONSTANTS, _ARITHMETIC, _REDUCTIONS_AND_PRODUCTS, _LAYERS, _LOSSES)
_FUNCTIONS = {name for names in _NAMES for name in names.split()}

EXACT_UNDER_VMAP = frozenset(
    {
        *_FUNCTIONS,
        *(f"{name}_" for name in _FUNCTIONS),
        NO_GRAD,
        PADDED_EMBEDDING,
        WEIGHTED_MEAN,
        "_set_grad_enabled",
    }
)
