mode: null # offline, online or disabled; null is WANDB_MODE, or else offline
project: longlag
entity: null
group: null # null is the name of the sweep's directory
name: null # null is the cell, the task and the seed
tags: []
