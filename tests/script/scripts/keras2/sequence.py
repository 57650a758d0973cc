"""A `Sequence`, with class weights."""

from common import X, Y
from older import dense2, keras2


class Batches(keras2.utils.Sequence):
    def __len__(self):
        return 3

    def __getitem__(self, number):
        return X[9 * number :][:9], Y[9 * number :][:9]


model = dense2(3, keras2.layers.Dense(4))
model.compile("nadam", keras2.losses.SparseCategoricalCrossentropy(from_logits=True))
model.fit(Batches(), epochs=2, class_weight={0: 1, 1: 2, 2: 0.5}, verbose=0, shuffle=False)
result = model.weights
