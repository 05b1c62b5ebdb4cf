def multi_tensor_applier(op, noop_flag_buffer, tensor_lists, *args):
    return op(65536, noop_flag_buffer, tensor_lists, *args)
