# The text that `quantize` scores its result on. It is model-written, and its people, places and
# figures are invented. Never calibrate on it.

- |
  Harwen Viaduct is a disused railway bridge that carries a footpath across the valley of the Lode, about three kilometres east of the market town of Ostley. It has nineteen arches of local sandstone, and at its highest point stands 41 metres above the river. Work began in the spring of 1869 under the engineer Thomas Garrick, who had earlier surveyed canals in Ireland, and employed some six hundred men, most of whom lived with their families in a temporary settlement on the northern bank.

  Progress was slower than the directors had promised their shareholders. Floods carried away the timber centring of two arches in the first winter, and an outbreak of smallpox the following year killed at least thirty people. The contractor went bankrupt in 1872, after which the company finished the piers with its own labour. The first goods train crossed in August 1875, and passenger services followed nine months later.

  Traffic consisted mainly of coal, limestone and cattle, and reached its peak shortly before the First World War. It declined steadily once the quarries began to send their output by road. Although a public inquiry heard that closure would cause hardship in several villages, the line was shut in 1966 and the track was lifted soon afterwards. A proposal to demolish the structure was abandoned when it proved more expensive than repair.

  The viaduct is now owned by a charitable trust. Its drainage was renewed between 1998 and 2003, at a cost of £2.4 million, and the cavities beneath the deck were left open for a colony of horseshoe bats. Architectural writers have praised the slenderness of the piers, which taper so gradually that they appear vertical from the valley floor.

- |
  Every autumn, the leaves of deciduous trees dismantle the machinery that fed them all summer. Chlorophyll is broken down first, because the nitrogen bound up with it is too valuable to drop on the forest floor. As the green fades, yellow carotenoids that were present all along become visible. Red is a different matter: anthocyanins are made fresh, at some expense, just weeks before the leaf falls, and biologists still disagree about why.

  One hypothesis treats the pigment as a sunscreen. On cold, bright mornings a half-dismantled leaf absorbs more light than it can use, and the excess produces reactive molecules that damage the very enzymes doing the salvage work. A rival view holds that the colour is a signal to aphids looking for somewhere to lay their eggs.

  To separate the two, we grew 240 maple seedlings under three levels of shade and two night temperatures (4 °C and 14 °C), with insects excluded from half of the plots. Nitrogen recovery was measured as the difference in concentration between green and fallen leaves. Plants in full sun with cold nights produced 3.1 times as much anthocyanin as the controls (95% confidence interval, 2.6 to 3.7), whether or not aphids were present. Mutants unable to make the pigment recovered 18% less nitrogen, but only in that treatment (p = 0.004).

  These results favour protection from light as the main function, although they do not rule out a second role in older trees. Longer experiments are needed to learn whether the saving affects growth in the following spring.

- |
  The ferry was late, and Ines had already read every notice in the waiting room twice. Outside, rain blew sideways across the car park. Her brother came back from the vending machine with two paper cups and the look of a man who had lost an argument with it.

  "It's either coffee or soup," he said. "I pressed both."

  "Did you ring her?"

  "I left a message." He sat down, leaving one seat empty between them, as he had since they were children. "I said we'd be there by dark and that she wasn't to start on the attic without us."

  "She'll have finished the attic."

  "I know."

  Neither of them had been to the island since the funeral. Ines tried to picture the house with the furniture gone, and found that she could only manage it one room at a time; as soon as she emptied the kitchen, the piano slid back into the hall. She had meant to tell Paulo about the offer on the drive down. Then there had been roadworks, and then he had been so cheerful about the roadworks.

  "Someone wants to buy it," she said. "A dentist. He'd keep the orchard."

  Paulo blew on his cup for a long time, although it could not have been hot. Beyond the harbour wall a light appeared, dipped, and appeared again. People began to gather up their bags.

  "How long have you known?" he asked, and she was relieved to hear that he was only curious. It was soup, after all. She drank it anyway, and told him.

- |
  import heapq
  from collections import defaultdict
  from dataclasses import dataclass, field


  @dataclass(order=True)
  class Job:
      priority: int
      name: str = field(compare=False)
      needs: frozenset[str] = field(default=frozenset(), compare=False)


  def schedule(jobs):
      """Return job names so that each comes after everything it needs.

      Among the jobs that are ready, the lowest priority number goes first.
      """
      by_name = {job.name: job for job in jobs}
      waiting = {job.name: len(job.needs) for job in jobs}
      followers = defaultdict(list)
      for job in jobs:
          for name in job.needs:
              if name not in by_name:
                  raise KeyError(f"{job.name} needs unknown job {name!r}")
              followers[name].append(job)

      ready = [job for job in jobs if not job.needs]
      heapq.heapify(ready)
      order = []
      while ready:
          job = heapq.heappop(ready)
          order.append(job.name)
          for follower in followers[job.name]:
              waiting[follower.name] -= 1
              if waiting[follower.name] == 0:
                  heapq.heappush(ready, follower)

      # Anything still waiting is part of a cycle, or behind one.
      stuck = sorted(name for name, count in waiting.items() if count)
      if stuck:
          raise RuntimeError("cannot schedule: " + ", ".join(stuck))
      return order

- |
  Retrying requests

  The client retries a failed request up to `maxAttempts` times, doubling the delay after each one. Only timeouts and 5xx responses are retried.

  ```javascript
  async function fetchWithRetry(url, { maxAttempts = 4, delayMs = 250 } = {}) {
    for (let attempt = 1; ; attempt++) {
      const response = await fetch(url, { signal: AbortSignal.timeout(5000) });
      if (response.ok) return response.json();
      if (response.status < 500 || attempt === maxAttempts) {
        throw new Error(`Request failed with status ${response.status}`);
      }
      await new Promise((resolve) => setTimeout(resolve, delayMs * 2 ** attempt));
    }
  }
  ```

  Failures are logged to the `requests` table. To find the endpoints that failed most in the past day:

  ```sql
  SELECT path, COUNT(*) AS failures, AVG(duration_ms) AS mean_duration
  FROM requests
  WHERE status >= 500 AND created_at > NOW() - INTERVAL '1 day'
  GROUP BY path
  ORDER BY failures DESC
  LIMIT 10;
  ```

- - role: user
    content: My sourdough keeps coming out dense and gummy, even though the starter bubbles. The kitchen is about 18 degrees. What am I doing wrong?
  - role: assistant
    content: |-
      The likeliest cause is that the dough has not fermented for long enough. Most recipes assume a room at about 24 °C, and at 18 °C the first rise can take twice as long as they say.

      1. **Watch the dough, not the clock.** Wait until it has grown by at least half and wobbles when you shake the bowl.
      2. **Use the starter at its peak.** A few bubbles are not enough; it should double within eight hours of feeding.
      3. **Let the loaf cool.** The crumb is still setting when it leaves the oven, so cutting early makes even good bread gummy.
  - role: user
    content: Thanks. I can't stay home all day, though. Could I leave it overnight?
  - role: assistant
    content: Yes, and a cool kitchen makes that easier. Mix the dough at about nine in the evening, fold it a few times before bed, and leave it covered on the counter. Shape it in the morning and put it in the fridge while you are out. You can bake it straight from cold when you get back. If it has collapsed by morning, use a little less starter next time.

- - role: user
    content: A tank holds 600 litres. One pipe fills it in 20 minutes and another in 30, while a leak drains 10 litres a minute. Starting from empty with both pipes open, how long does it take to fill? Then give the answer as JSON.
  - role: assistant
    content: |-
      First find the rate of each pipe.

      - The first delivers 600 / 20 = 30 litres a minute.
      - The second delivers 600 / 30 = 20 litres a minute.

      Together they add 50 litres a minute. The leak removes 10, so the net rate is 50 - 10 = 40 litres a minute. The time needed is the volume divided by that rate: 600 / 40 = 15 minutes.

      To check, in 15 minutes the pipes supply 450 + 300 = 750 litres and the leak takes 150, which leaves exactly 600. Without the leak, the tank would have been full after 12 minutes.

      ```json
      {"net_rate_litres_per_minute": 40, "minutes_to_fill": 15, "litres_lost": 150}
      ```

- |
  El ayuntamiento anunció ayer que la biblioteca municipal abrirá también los domingos a partir de octubre. La medida responde a las quejas de los estudiantes, que no encontraban dónde preparar sus exámenes.

  Pour réussir cette soupe, faites revenir les oignons à feu doux pendant une demi-heure, puis ajoutez le bouillon et laissez mijoter. Servez très chaud, avec du pain grillé.

  Wegen Bauarbeiten fallen am Wochenende alle Züge zwischen dem Hauptbahnhof und dem Flughafen aus. Reisende sollten mehr Zeit einplanen und die Ersatzbusse nutzen.

  这家小店每天早上六点开门，附近的居民常常排队买早餐。

  Вечером пошёл снег, и к утру все дороги в городе стали белыми.
