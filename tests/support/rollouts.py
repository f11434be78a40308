"""Episodes sampled from a Gymnasium environment."""


def generate_rollouts(env, policy, episode_count):
    """Yield each episode's observations, actions, rewards, terminations and truncations."""
    for seed in range(episode_count):
        states, steps = [env.reset(seed=seed)[0]], []
        while not (steps and any(steps[-1][2:])):
            action = policy(states[-1], len(steps))
            state, *outcome, _ = env.step(action)
            states.append(state)
            steps.append((action, *outcome))
        yield states, *map(list, zip(*steps, strict=True))
