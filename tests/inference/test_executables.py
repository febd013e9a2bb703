import jax
import numpy as np

from probgraph.inference.executables import executable


def test_a_kept_program_is_reused_only_under_the_settings_that_it_was_compiled_with():
    def uniform(size, seed):
        return jax.random.uniform(jax.random.key(seed), (size,), "float32")

    seed, programs = np.uint32(1), []
    for partitionable in True, False, True:
        with jax.threefry_partitionable(partitionable):
            programs.append(executable(uniform, (4,), (seed,), None))
            np.testing.assert_array_equal(programs[-1](seed), uniform(4, seed))
    assert programs[2] is programs[0]
