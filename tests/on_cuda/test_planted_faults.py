"""The simulated card refuses what a real one would."""

import pytest

from tests.support.runs import result_of

pytestmark = pytest.mark.sweep

IN_THE_STEP = """
    from halfstep.engine.train_step.step import TrainStep
    update = TrainStep.update

    def update_with_a_fault(self):
        bias = self.model.fc.bias.data
        {}
        update(self)

    TrainStep.update = update_with_a_fault
"""


@pytest.fixture
def run_with(card, on_cuda):
    def run(fault, **options):
        settings = [*on_cuda, "audit.at_start=false", "ops=reference", "ops.optimizer=fused"]
        return card.run(*settings, code=IN_THE_STEP.format(fault), network="basic", **options)

    return run


def test_a_cpu_tensor_in_the_step_is_an_error(run_with):
    assert "Expected all tensors to be on the same device" in run_with("bias.add_(torch.zeros(3))", exit_code=1).stderr


def test_a_host_read_in_the_step_costs_the_graph(run_with, folder):
    output = run_with("bias.sum().item()")
    assert (
        output.stderr.count("without a CUDA graph, which failed on rank 0: RuntimeError: called a synchronizing") == 1
    )
    assert not result_of(folder)["cuda_graph"]


def test_a_freed_input_costs_the_graph(run_with, folder):
    fault = """
        bias.add_(vars(self).pop("zeros", 0))  # made by the step before, and freed here
        if not torch.cuda.is_current_stream_capturing():
            self.zeros = torch.zeros_like(bias)
    """
    assert "the graph uses a tensor that has been freed" in run_with(fault).stderr
    assert not result_of(folder)["cuda_graph"]


def test_the_card_keeps_the_rules_of_a_gpu(card):
    program = """
        import pytest

        assert torch.empty(4, device="cuda").isnan().all()

        x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            doubled = 2 * x
        x.fill_(3)
        graph.replay()
        assert doubled.tolist() == [6] * 4
        del x
        with pytest.raises(RuntimeError, match="has been freed"):
            graph.replay()

        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2**40, device="cuda")
        with pytest.raises(RuntimeError, match="capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            doubled.sum().item()
        print("all held")
    """
    assert card.run(code=program).stdout == "all held\n"
