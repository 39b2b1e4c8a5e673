"""A user's algorithm, which wrote `own_update.zip`.

`save` does not store an algorithm's class, so its user defines the class again before `load`.
"""

from sb3_recurrent import RecurrentPPO


class PolicyGradient(RecurrentPPO):
    def update(self):
        self.steps_taken = getattr(self, "steps_taken", [])
        ent_coef = self.learner.scheduled("ent_coef", low=0)
        for epoch in range(self.n_epochs):
            for batch in self.learner.minibatches(self.batch_size, epoch):
                values, log_prob, entropy = self.policy.evaluate_sequences(batch)
                loss = -(self.learner.normalized(batch.advantages) * log_prob).mean() - ent_coef * entropy.mean()
                loss = loss + self.vf_coef * self.learner.value_loss(values, batch.returns)
                if epoch == 0:
                    self.steps_taken.append(self.learner.step(loss))
                else:  # Off in the second epoch, and on in the third.
                    self.steps_taken.append(self.learner.step(loss, skip_if=loss.new_tensor(epoch - 1.5)))
            self._n_updates += 1
