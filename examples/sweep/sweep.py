"""The same sweep from Python: python sweep.py"""

import towline as sky

task = sky.Task.from_yaml("task.yaml")
requests = []
for lr in [0.01, 0.1, 0.5]:
    task.update_envs({"LR": lr})
    requests.append(sky.jobs.launch(task, name=f"train-{lr}"))
for request in requests:
    job_ids, _ = sky.get(request)
    sky.jobs.tail_logs(job_id=job_ids[0])
