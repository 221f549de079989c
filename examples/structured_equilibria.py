"""Fit each structured family to a small problem, then read its certificate or its savings."""

import torch
from torch import nn

import silva_networks as silva


def fit(name, model, inputs, target, steps=40):
    """Train, print the error before and after, and return the full result in eval mode."""
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(*inputs), target)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"{name}: squared error {losses[0]:.4f} -> {losses[-1]:.4f}")
    with torch.no_grad():
        return model.eval()(*inputs, return_result=True)


def main():
    torch.manual_seed(0)

    data = silva.make_monotone_operator_dataset()
    result = fit("monotone", silva.SILVAMonotoneOperatorEquilibrium(4, 6, 2), [data.inputs], data.target)
    print(f"  least eigenvalue {result.monotonicity_certificate:.3f} > 0, by {result.splitting}")

    data = silva.make_positive_concave_dataset()
    model = silva.SILVAPositiveConcaveEquilibrium(3, 5, 1)
    result = fit("positive-concave", model, [data.inputs], data.target)
    print(f"  least weight {result.minimum_weight:.3f} >= 0, least state {result.state.min():.3f}")

    data = silva.make_non_euclidean_robustness_dataset()
    model = silva.SILVANonEuclideanEquilibrium(4, 6, 6)
    result = fit("non-Euclidean", model, [data.inputs], data.equilibrium)
    safe = result.certified_radius > data.perturbation_radius
    kept = model(data.perturbed_inputs).argmax(1) == result.output.argmax(1)
    print(f"  measure {result.one_sided_lipschitz:.3f} < 1")
    print(
        f"  {safe.sum()} of {len(safe)} predictions certified; {kept[safe].sum()} of those survive the noise"
    )

    data = silva.make_eignn_chain_dataset()
    model = silva.SILVAEfficientInfiniteGraphEquilibrium(3, 4, 1, gamma=data.gamma)
    result = fit("infinite graph", model, [data.inputs, data.graph_operator], data.target)
    print(f"  spectral margin {result.denominator_margin:.3f} > 0, {result.solve_mode}")

    data = silva.make_mgnni_multiscale_dataset()
    model = silva.SILVAMultiscaleGraphImplicitNetwork(3, 4, 1, scales=data.scales, gamma=data.gamma)
    result = fit("multiscale graph", model, [data.inputs, data.graph_operator], data.target)
    shares = ", ".join(f"{share:.2f}" for share in result.attention_weights.mean(0))
    print(f"  mean attention to {result.scales} hops: {shares}")

    data = silva.make_delta_heterogeneous_dataset()
    recurrent = nn.Linear(6, 6, bias=False).requires_grad_(False)
    recurrent.weight.copy_(data.rates.diag())
    model = silva.SILVADeltaEquilibrium(
        3, 6, 1, recurrent=recurrent, activation=nn.Identity(), delta_threshold=1e-3
    )
    result = fit("delta", model, [data.inputs], data.target)
    print(f"  {result.mean_active_fraction:.0%} of changes sent, exact residual {result.exact_residual:.1e}")


if __name__ == "__main__":
    main()
