"""The Ray side. All of it runs in the flow process, but for the actor and the few tasks that say so."""
