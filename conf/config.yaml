defaults:
  - open_sections # lets longlag name a misspelt key and its valid choices
  - cell: lstm # `longlag list` shows the cells, tasks and their options
  - block: none # what stands around the cell in each layer: prenorm, postnorm or your own
  - task: adding
  - optimizer: adam
  - scheduler: none
  - trainer: default
  - logger: wandb
  - loggers: null # further Lightning loggers, each under a name and with a _target_
  - callbacks: null # Lightning callbacks, likewise
  - _self_
  - model: null # these three have no stock choices, but ./conf may
  - training: null
  - probe: null
  - experiment: null
  - override hydra/job_logging: none

seed: 0
engine: auto # auto, fused or eager
threads: null # torch's threads; null is every core, or this job's share of them
cells: {} # cells.<name>.<option> applies only when that cell is selected
test_lengths: [] # also test the best checkpoint at these lengths
init_from: null # a run's directory, whose best weights this run starts from

model:
  hidden_size: 64
  parameter_budget: null # replaces hidden_size with the width that comes nearest to this many parameters
  num_layers: 1
  layers: null # a cell for each layer, such as [mlstm,attention], in the place of `cell`
  bidirectional: false # for tasks that are scored at the last step
  dropout: 0.0 # between layers; in a block, on the cell's output
  output_dropout: 0.0 # before the read-out
  embedding_size: null # for integer inputs; null is the hidden size
  embedding_std: 1.0 # of the initial embeddings
  embedding_dropout: 0.0

training:
  weight_noise: 0.0 # standard deviation, drawn anew for each batch
  truncate: null # backpropagate through at most this many steps; the state is still carried
  regulariser: 0.0 # the weight, alpha, of Pascanu's norm-preserving regulariser
  patience: null # stop after this many validations without a better loss
  stop_after_solved: null # stop this many steps after the task is first solved
  curriculum: [] # lengths to train at, in this order, before task.length
  curriculum_steps: 200 # at each of them

probe:
  enabled: true
  every: null # steps between probes; null is at least 100 at first, and ever more as the run goes on
  batch_size: null # null is 16, or down to 4 where sequences are long or the model is large
  diagnostics: [] # any of gates, lyapunov, eigenvalues, rank, inputs, weights

hydra:
  run:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: ${hydra.run.dir}
  output_subdir: null # Hydra would write there before longlag has checked whose directory it is
  job:
    name: longlag
    chdir: false
  hydra_logging: # for what the readers say about a file
    formatters:
      simple:
        format: "note: %(message)s"
    handlers:
      console:
        stream: ext://sys.stderr
    root:
      level: WARNING
  callbacks:
    sweep:
      _target_: longlag.cli.hydra.app.TakeOverSweep
