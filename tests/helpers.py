def relative_error(ours, theirs):
    ours, theirs = ours.detach().double().cpu(), theirs.detach().double().cpu()
    assert ours.shape == theirs.shape
    return ((ours - theirs).norm() / theirs.norm()).item()
