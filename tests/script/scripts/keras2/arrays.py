"""`fit` on arrays, with sample weights, batch norm, dropout and validation."""

from common import WEIGHTS, X
from older import dense2, keras2

model = dense2(3, keras2.layers.BatchNormalization(), keras2.layers.Dropout(0.3))
model.compile(keras2.optimizers.Adam(0.01, epsilon=1e-3), "mse", weighted_metrics=["mae"])
options = {"batch_size": 9, "epochs": 2, "verbose": 0, "shuffle": False}
history = model.fit(X, X[:, :3], sample_weight=WEIGHTS, validation_data=(X, X[:, 3:]), **options)
result = [model.weights, history.history]
