import pytest

from sb3_recurrent.policies.modes import evaluation_mode
from tests.scripted import small_model


@pytest.mark.parametrize("is_training", [True, False])
def test_each_module_gets_its_own_mode_back_even_after_an_error(is_training):
    policy = small_model().policy.train(is_training)
    policy.actor_memory.train(not is_training)
    before, inside = [module.training for module in policy.modules()], []
    with pytest.raises(KeyboardInterrupt), evaluation_mode(policy):
        inside += [module.training for module in policy.modules()]
        raise KeyboardInterrupt
    assert set(inside) == {False}
    assert [module.training for module in policy.modules()] == before
