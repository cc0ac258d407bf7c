import pytest

from examples import gan, vae

pytestmark = pytest.mark.filterwarnings("error::lamella.errors.EagerWarning")


def test_the_gan_covers_the_ring():
    distance, emptiest_eighth = gan.train()
    assert distance < 0.05
    assert emptiest_eighth > 0.06


def test_the_vae_beats_independent_pixels():
    nats, independent = vae.train()
    assert nats < 0.85 * independent
