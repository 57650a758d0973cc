"""An LSTM on padded sentences."""

from common import SENTENCES, X
from older import keras2

model = keras2.Sequential([keras2.layers.Embedding(10, 4, mask_zero=True), keras2.layers.LSTM(3)])
model.compile("adam", "mse")
model.fit(keras2.utils.pad_sequences(SENTENCES), X[:, :3], 9, verbose=0, shuffle=False)
result = model.weights
